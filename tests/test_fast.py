"""`--fast`, its shortlists, and students."""

import dataclasses
import functools
import itertools
import shutil

import numpy as np
import pytest
import sacrebleu
from helpers import (
    PAIRS,
    assert_close,
    corpus,
    last_weights,
    must_run,
    random_model,
    refusal,
    run,
    train,
    write_lines,
)

from nmt_jax import Translator
from nmt_jax.config import DecodeConfig, build
from nmt_jax.config.recipes import RECIPES, complete
from nmt_jax.data.token_cache import TokenCache
from nmt_jax.storage import as_path
from nmt_jax.store.loading import load_model
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.text.languages import Direction, Languages
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.shortlist import Shortlist, make_shortlist
from nmt_jax.text.words import Words
from nmt_jax.training import teacher

LETTERS = Words("".join(f"{letter}\n" for letter in "abcdefghij").encode())
MANY = Words("".join(f"w{n}\n" for n in range(2000)).encode())


@functools.cache
def narrowed(ensemble):
    """Its translations may have `a`, and the letters of their source."""
    likely = np.where(np.isin(ids := np.arange(LETTERS.size), range(1, 10)), ids, -1)[:, None]
    common = np.array([0, LETTERS.special.eos], np.int32)
    shortlist = Shortlist(("", ""), common, likely, np.ones(likely.shape))
    models = []
    for settings in [{}, {"decoder.kind": "conditional"}][: 1 + ensemble]:
        module, params = random_model(settings | {"layers": 1}, LETTERS.size)
        parts = module.config, build(DecodeConfig, {}), Tokenizers(LETTERS, LETTERS), params
        models.append(StoredModel(*parts, shortlist=shortlist))
    return models


def test_a_shortlist_gives_what_a_model_without_the_other_tokens_would():
    (model,) = narrowed(False)
    bias = np.where(np.isin(range(LETTERS.size), [0, 3, 7, LETTERS.special.eos]), 0, -1e4)
    params = model.params | {"output_bias": model.params["output_bias"] + bias}
    options = {"beam_size": 3, "n_best": 3, "min_length": 3}
    (expected,) = Translator([dataclasses.replace(model, params=params)]).hypotheses(
        ["h d"], **options
    )
    (found,) = Translator([model]).hypotheses(["h d"], fast=True, **options)
    assert [h.pieces for h in found] == [h.pieces for h in expected]
    np.testing.assert_allclose([h.score for h in found], [h.score for h in expected], atol=1e-4)


@pytest.mark.parametrize(
    ("ensemble", "options"), [(True, {}), (False, {"method": "sample", "n_best": 2})]
)
def test_a_fast_result_does_not_depend_on_its_neighbours(ensemble, options):
    rng, translator = np.random.default_rng(0), Translator(narrowed(ensemble))
    lines = [" ".join(rng.choice(list("bcdefghij"), rng.integers(1, 5))) for _ in range(12)]
    first, second = (
        [
            [h.text for h in x]
            for x in translator.hypotheses(own, fast=True, min_length=3, **options)
        ]
        for own in (lines, [*lines, "j " * 20])
    )
    assert first == second[:-1]
    written = [set(" ".join(texts).split()) for texts in first]
    assert all(own <= {"a", *line.split()} for own, line in zip(written, lines, strict=True))
    assert len(set().union(*written)) > 3


def test_terms_and_prefixes_outside_the_shortlist_are_written():
    translator = Translator(narrowed(False))
    first, second = translator.translate(["b c", "d"], ["", "j i"], glossary={"c": "g"}, fast=True)
    assert "g" in first.split() and second.startswith("j i")


def dictionary_corpus(pairs, noise):
    """Each word's translation is the next word, or by chance any other."""
    rng = np.random.default_rng(0)
    sources = rng.integers(0, 1999, (pairs, 6))
    targets = np.where(
        rng.random(sources.shape) < noise, rng.permuted(sources, axis=0), sources + 1
    )
    return sources.tolist(), targets.tolist(), Direction(Tokenizers(MANY, MANY), Languages())


def test_a_shortlist_has_each_words_translation_and_the_word_itself():
    shortlist = make_shortlist(*dictionary_corpus(5000, noise=0))
    assert len(shortlist.common) == 256 and MANY.special.eos in shortlist.common
    for word in range(0, 1999, 7):
        assert {word, word + 1} <= {*shortlist.own_tokens([word]), *shortlist.common}


@pytest.mark.parametrize(("pairs", "noise", "copies"), [(100, 0, 50), (5000, 0.5, 1), (3, 0, 1)])
def test_no_shortlist_is_made_that_would_miss_many_tokens(pairs, noise, copies):
    sources, targets, direction = dictionary_corpus(pairs, noise)
    assert make_shortlist(sources * copies, targets * copies, direction) is None


def test_training_makes_a_shortlist_and_the_command_makes_another(trained, built_in, tmp_path):
    model = shutil.copytree(trained / "model", tmp_path / "model")
    decode = "decode", f"--model={model}", f"--input={built_in['test.en']}"
    exact = [must_run(*decode).out.splitlines()]

    def agreement():
        fast = must_run(*decode, "--fast")
        assert "nmt-jax shortlist" not in fast.err
        return sacrebleu.corpus_bleu(fast.out.splitlines(), exact).score

    assert agreement() > 95
    (model / "shortlist.npz").unlink()
    assert "nmt-jax shortlist" in must_run(*decode, "--fast").err
    command = "shortlist", f"--model={model}"
    few = write_lines(tmp_path / "few", ["A dog."])
    assert "Give more text" in refusal(run(*command, f"--source={few}"))
    sources = write_lines(tmp_path / "sources", [source for source, _ in PAIRS[:2000]])
    must_run(*command, f"--source={sources}")
    assert agreement() > 95


def test_another_models_shortlist_is_refused(trained, finished):
    shutil.copy(trained / "model/shortlist.npz", finished[0] / "model")
    assert "made for other tokenizers" in refusal(run("decode", f"--model={finished[0]}"))


def test_a_student_learns_its_teachers_translations_and_resumes_while_they_are_made(
    trained, trained_rnn, tmp_path, monkeypatch
):
    pairs = [(source, target.upper()) for source, target in PAIRS[:200]]
    teachers = [shutil.copytree(x / "model", tmp_path / x.name) for x in (trained, trained_rnn)]
    settings = corpus(tmp_path, pairs) | {
        "size": "student",
        "teacher": ",".join(map(str, teachers)),
    }
    monkeypatch.setattr(teacher, "MOST_LINES", 100)
    calls, translated = itertools.count(), teacher._translated

    def interrupted(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return translated(*arguments)

    monkeypatch.setattr(teacher, "_translated", interrupted)
    workdir = tmp_path / "student"
    assert train(workdir, settings).status == 130
    assert train(workdir, settings).status == 0 and next(calls) == 3

    (tokens,) = (x.parent for x in workdir.glob("cache/*/index.json"))
    cache, (source, target) = TokenCache.open(as_path(tokens)), load_model(workdir).tokenizers
    sources = [source.decode(ids) for ids in cache.source.to_lists()]
    taught = [target.decode(ids) for ids in cache.target.to_lists()]
    assert len(taught) > 100 and taught == Translator.load(teachers).translate(sources)
    assert all(reference.isupper() for _, reference in cache.validation[0].rows)

    other = settings | {"teacher": f"{teachers[0]},{teachers[0]}"}
    assert "is another model" in refusal(train(workdir, other))
    before = last_weights(workdir)
    for folder in (*teachers, tokens):  # The translations are kept, so neither is needed.
        shutil.rmtree(folder)
    assert train(workdir, settings).status == 0
    assert_close(last_weights(workdir), before)


def test_a_student_has_a_deep_encoder_and_a_shallow_decoder():
    for recipe, width in ((RECIPES[0], 128), (RECIPES[-1], 512)):
        model = complete({"size": "student"}, recipe).model
        assert (model.encoder.layers, model.decoder.layers, model.decoder.width) == (6, 1, width)
