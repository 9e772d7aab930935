"""Several corpora, directions and validation sets."""

import json

import pytest
from helpers import PAIRS, corpus, metrics, must_run, refusal, run, train

from nmt_jax import Translator, UserError
from nmt_jax.config import Config, build
from nmt_jax.data.parts import shares, training_parts
from nmt_jax.data.token_cache import TokenCache
from nmt_jax.storage import as_path
from nmt_jax.text.lines import read_lines

LANGUAGES = {"data.source_language": "en", "data.target_language": "de"}


def table(path, pairs):
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
    return path


def trained_pairs(workdir):
    (directory,) = (workdir / "cache").iterdir()
    cache, (source, target) = (
        TokenCache.open(as_path(directory)),
        Translator.load(workdir).tokenizers,
    )
    sides = zip(cache.source.to_lists(), cache.target.to_lists(), strict=True)
    return [(source.pieces[x[0]], source.decode(x), target.decode(y)) for x, y in sides]


def test_one_model_learns_both_directions_but_not_to_write_back_translations(tmp_path):
    real, made = (
        table(tmp_path / "real.tsv", PAIRS[:200]),
        table(tmp_path / "made.tsv", PAIRS[200:300]),
    )
    settings = LANGUAGES | {
        "data.train": f"{real},{made}",
        "data.back_translated": "false,true",
        "data.both_directions": True,
    }
    result = train(workdir := tmp_path / "run", settings)
    sides = (read_lines(workdir / f"held-out/en-de.{side}") for side in ("source", "target"))
    held_out = set(zip(*sides, strict=True))
    assert len(held_out) == 10 and held_out < set(PAIRS[:200])
    assert set(trained_pairs(workdir)) == {
        *((">>de<<", en, de) for en, de in set(PAIRS[:300]) - held_out),
        *((">>en<<", de, en) for en, de in set(PAIRS[:200]) - held_out),
    }
    (record,) = metrics(workdir)
    losses = [record[f"valid_loss/held-out.{direction}"] for direction in ("en-de", "de-en")]
    assert record["valid_loss"] == pytest.approx(sum(losses) / 2) and losses[0] != losses[1]
    assert "held-out.de-en: BLEU" in result.err

    translator = Translator.load(workdir)
    with pytest.raises(UserError, match="give target_language"):
        translator.translate(["Ein Hund."])
    told = [
        translator.hypotheses(["Ein Hund."], target_language="en"),
        translator.hypotheses(["Ein Hund."], source_language="de"),
        translator.hypotheses([">>en<< Ein Hund."]),
    ]
    assert told[0] == told[1] == told[2]
    assert "both_directions" in refusal(train(workdir, settings | {"data.both_directions": False}))


def test_each_validation_set_is_reported_and_plotted_and_the_first_chooses(tmp_path):
    sets = table(tmp_path / "new$.tsv", PAIRS[200:204]), table(tmp_path / "old.tsv", PAIRS[204:208])
    settings = corpus(tmp_path) | {"data.valid": ",".join(map(str, sets))}
    assert train(tmp_path / "run", settings).status == 0
    (record,) = metrics(tmp_path / "run")
    assert record["valid_loss"] == record["valid_loss/new$.tsv"] != record["valid_loss/old.tsv"]
    (tmp_path / "other").mkdir()
    (tmp_path / "other/metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 2}))
    must_run("plot", tmp_path / "run", tmp_path / "other", f"--output={tmp_path}/curves.svg")
    picture = (tmp_path / "curves.svg").read_text()
    assert all(x in picture for x in ("run: new$.tsv", "run: old.tsv", "other: training"))


def test_small_languages_are_sampled_up():
    settings = {
        "data.train": "a,b,c",
        "data.source_language": "en",
        "data.target_language": "de,de,fr",
    }
    assert shares(build(Config, settings).data, [600, 300, 100]) == pytest.approx([0.6, 0.3, 0.1])
    warm = build(Config, settings | {"data.language_temperature": 2}).data
    assert shares(warm, [600, 300, 100]) == pytest.approx([0.5, 0.25, 0.25])


def test_one_file_can_have_several_pairs_of_languages():
    settings = {
        "data.train": "a.tmx",
        "data.source_language": "en",
        "data.target_language": "de,fr",
    }
    parts = training_parts(build(Config, settings).data)
    assert [part.name for part in parts] == ["a.tmx (en to de)", "a.tmx (en to fr)"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("train=a,b,c target_language=de,fr", "has 2 codes, and there are 3"),
        ("train=a,b target_language=de,fr valid=x,y,z", "data.valid_target_language has 2"),
        ("train=a,b back_translated=true", "has 1 values for 2 corpora"),
        ("train=a both_directions=true", "needs a data.source_language"),
    ],
)
def test_lists_that_do_not_fit_are_refused(flags, message, tmp_path):
    arguments = [f"--config.data.{flag}" for flag in flags.split()]
    assert message in refusal(run("train", f"--workdir={tmp_path}", *arguments))
