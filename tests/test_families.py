"""T5, MADLAD-400, M2M100, NLLB and mBART-50 against `transformers` and CTranslate2."""

import json
import shutil

import numpy as np
import pytest
from helpers import PAIRS, assert_close, corpus, flags, must_run, refusal, run

from nmt_jax import Translator, UserError
from nmt_jax.store.loading import load_model
from nmt_jax.text.lines import read_lines

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
ctranslate2 = pytest.importorskip("ctranslate2")
published = pytest.importorskip("published")

pytestmark = pytest.mark.xdist_group("families")
EN_DE = {"source_language": "en", "target_language": "de"}
STEPS = 12


@pytest.fixture(scope="module")
def news(shared):
    sides = (read_lines(shared / f"data/news/newstest2016.{x}.gz") for x in ("en", "de"))
    return list(zip(*sides, strict=True))


@pytest.fixture(scope="module")
def built(tmp_path_factory, news):
    """Gives a family's Hugging Face folder and its import."""
    root = tmp_path_factory.mktemp("families")

    def build(family):
        theirs, ours = root / family.__name__, root / f"{family.__name__}-imported"
        if not theirs.exists():
            theirs.mkdir()
            family(theirs, [line for pair in news[:300] for line in pair])
            must_run("import", theirs, f"--output={ours}")
        return theirs, ours

    return build


def encoded(folder, told, pairs):
    """Their tokenizer, and each pair's ids by it."""
    prefix = told if isinstance(told, str) else ""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if isinstance(told, tuple):
        tokenizer.src_lang, tokenizer.tgt_lang = told
    batches = [tokenizer(prefix + source, text_target=target) for source, target in pairs]
    ids = [(x["input_ids"], x["labels"]) for x in batches]
    if getattr(tokenizer, "legacy_behaviour", False):  # Its decoder still begins with the tag.
        ids = [(source, target[-1:] + target[:-1]) for source, target in ids]
    return tokenizer, ids


def our_results(model, pairs, languages=EN_DE):
    translator, (sources, targets) = Translator.load(model), zip(*pairs, strict=True)
    options = languages | {"as_is": True}
    found = translator.hypotheses(sources, beam_size=1, max_length=STEPS, min_length=0, **options)
    banned = translator.tokenizers.target.banned_ids()
    return translator.score(sources, targets, **options), [x[0] for x in found], banned


def check_transformers(folder, told, pairs, results):
    (tokenizer, ids), (scores, found, banned) = encoded(folder, told, pairs), results
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    start, tags = model.config.decoder_start_token_id, int(isinstance(told, tuple))
    for (source, target), score, best in zip(ids, scores, found, strict=True):
        assert score.ids == (source, target)
        with torch.no_grad():
            previous = torch.tensor([[start, *target[:-1]]])
            logits = model(torch.tensor([source]), decoder_input_ids=previous).logits[0]
        expected = logits.log_softmax(-1)[range(len(target)), target].tolist()
        assert_close(score.token_log_probs[tags:], expected[tags:], 1e-3)
        (generated,) = model.generate(
            torch.tensor([source]),
            decoder_input_ids=torch.tensor([[start, *target[:tags]]]),
            num_beams=1,
            max_length=STEPS + 1,
            forced_bos_token_id=None,
            forced_eos_token_id=None,
            suppress_tokens=banned,
        ).tolist()
        assert best.pieces[0][1] == generated[1:]
        text = tokenizer.decode(generated[1 + tags :], skip_special_tokens=True)
        assert best.text.split() == text.split() or "broken_character" in best.warnings


def check_ctranslate2(folder, told, pairs, results):
    (tokenizer, ids), (scores, found, banned) = encoded(folder / "tokenizer", told, pairs), results
    translator, tags = ctranslate2.Translator(str(folder)), int(isinstance(told, tuple))
    vocabulary = json.loads((folder / "shared_vocabulary.json").read_text("utf-8"))
    for pair, score, best in zip(ids, scores, found, strict=True):
        source, target = map(tokenizer.convert_ids_to_tokens, pair)
        (scored,) = translator.score_batch([source], [target[:-1]])
        assert_close(score.token_log_probs[tags:], scored.log_probs[tags:], 1e-3)
        (result,) = translator.translate_batch(
            [source],
            [target[:tags]],
            beam_size=1,
            min_decoding_length=0,
            max_decoding_length=STEPS,
            return_end_token=True,
            suppress_sequences=[[vocabulary[id]] for id in banned],
        )
        assert result.hypotheses[0] == [vocabulary[id] for id in best.pieces[0][1]]


def check_exports(ours, told, pairs, results, folder):
    for runtime, check in (("huggingface", check_transformers), ("ctranslate2", check_ctranslate2)):
        must_run("export", f"--model={ours}", f"--to={runtime}", f"--output={folder / runtime}")
        check(folder / runtime, told, pairs, results)
    must_run("import", folder / "huggingface", f"--output={folder}/back")
    before, after = load_model(ours), load_model(folder / "back")
    assert all(np.array_equal(x, after.weights[path]) for path, x in before.weights.items())
    assert after.tokenizers.target.pieces == before.tokenizers.target.pieces
    assert (after.licence, after.languages.before) == (before.licence, before.languages.before)


@pytest.mark.parametrize("family", published.FAMILIES)
def test_an_import_and_its_exports_agree_with_the_original(family, built, news, tmp_path):
    (theirs, ours), told = built(family), published.FAMILIES[family]
    pairs = [pair for pair in news[1000:] if 110 < min(map(len, pair)) < 130][:4]
    results = our_results(ours, pairs)
    check_transformers(theirs, told, pairs, results)
    check_exports(ours, told, pairs, results, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_published_weights_and_their_exports_agree_with_the_original(
    name, news, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setitem(globals(), "STEPS", 60)
    imported = run("import", name, f"--output={tmp_path}/ours")
    if "could not be downloaded" in imported.err:
        pytest.skip(f"{name} cannot be downloaded")
    assert "Its licence is apache-2.0." in imported.err
    told, pairs = published.FAMILIES[published.t5], news[::100]
    results = our_results(tmp_path / "ours", pairs)
    check_transformers(name, told, pairs, results)
    check_exports(tmp_path / "ours", told, pairs, results, tmp_path)


@pytest.mark.parametrize(
    ("family", "told"),
    [
        pytest.param(published.t5, "translate English to Klingon: ", marks=pytest.mark.slow),
        (published.m2m100, ("__en__", "__tlh__")),
        pytest.param(published.nllb, ("eng_Latn", "tlh"), marks=pytest.mark.slow),
    ],
)
def test_a_new_language_and_its_characters_are_added_and_exported(family, told, built, tmp_path):
    pairs = [(source, f"{target[:-1]}，狗 ʔœ。") for source, target in PAIRS[:60]]
    languages, first = {"source_language": "en", "target_language": "tlh"}, built(family)[1]
    settings = corpus(tmp_path, pairs) | {f"data.{name}": x for name, x in languages.items()}
    settings |= {"init_from": first, "train.max_steps": 2, "train.validate_every": 2}
    settings |= {"train.lora_rank": 2, "decode.beam_size": 1, "decode.max_length": STEPS}
    log = must_run("train", f"--workdir={tmp_path}/run", *flags(settings)).err
    assert "tlh is new to this model" in log and "œʔ。狗，" in log
    must_run("average", f"--model={tmp_path}/run", f"--output={tmp_path}/ours")
    old, new = (load_model(x).tokenizers.target for x in (first, tmp_path / "ours"))
    assert new.pieces[: old.size] == old.pieces
    assert new.encode(["A dog runs."]) == old.encode(["A dog runs."])
    assert new.decode(new.encode([pairs[0][1]])[0]) == pairs[0][1]
    results = our_results(tmp_path / "ours", pairs[:2], {})  # It has stored its languages.
    check_exports(tmp_path / "ours", told, pairs[:2], results, tmp_path)


def test_sixteen_bit_weights_are_kept_as_they_are(built):
    for family, kind in ((published.madlad, "bfloat16"), (published.mbart50, "float16")):
        assert {x.dtype.name for x in load_model(built(family)[1]).weights.values()} == {kind}


def test_a_licence_that_forbids_commercial_use_is_pointed_out(built, tmp_path):
    log = must_run("import", built(published.nllb)[0], f"--output={tmp_path}/ours").err
    assert "cc-by-nc-4.0, which forbids commercial use" in log


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (published.nllb, {"target_language": "de"}, "give source_language"),
        (published.nllb, EN_DE | {"target_language": "zh"}, "ambiguous.*zho_Han.*zho_Han"),
        (published.nllb, EN_DE | {"target_language": "Germen"}, r"Nearest are deu_Latn \(German"),
        (published.t5, {}, "give target_language.*French"),
        (published.t5, {"source_language": "fr", "target_language": "de"}, "Nearest are en"),
    ],
)
def test_a_missing_or_unknown_language_is_refused_with_the_nearest(built, family, options, message):
    with pytest.raises(UserError, match=message):
        Translator.load(built(family)[1]).translate(["A dog runs."], **options)


@pytest.mark.parametrize(
    ("family", "typed", "code"),
    [
        *((published.nllb, typed, "deu_Latn") for typed in ("de", "de-DE", "German", "DEU_latn")),
        (published.nllb, "zh-TW", "zho_Hant"),
        (published.nllb, "zh_CN", "zho_Hans"),
        (published.madlad, "zh", "zh"),
        (published.madlad, "zh-Hant", "zh_Hant"),
        (published.mbart50, "ja", "ja_XX"),
    ],
)
def test_a_language_can_be_typed_in_any_plain_way(built, family, typed, code):
    assert load_model(built(family)[1]).languages.code("target", typed) == code


def test_each_sentence_gets_the_tags_and_the_output_does_not(built):
    translator = Translator.load(built(published.nllb)[1])
    ((best,),) = translator.hypotheses(["A dog runs. Say fra_Latn now."], max_length=6, **EN_DE)
    pieces = translator.tokenizers.target.pieces
    assert [(pieces[s[0]], pieces[t[0]]) for s, t in best.pieces] == [("eng_Latn", "deu_Latn")] * 2
    assert "_Latn" not in best.text.replace("fra_Latn", "", 1)  # The one typed is only text.
    assert pieces.index("fra_Latn") not in best.pieces[1][0]


def test_a_missing_shard_or_one_outside_the_folder_is_refused(built, tmp_path):
    theirs = shutil.copytree(built(published.t5)[0], tmp_path / "theirs")
    shard, index = min(theirs.glob("model-*")), theirs / "model.safetensors.index.json"
    shard.rename(tmp_path / shard.name)
    assert f"lacks {shard.name}" in refusal(run("import", theirs, f"--output={tmp_path}/ours"))
    index.write_text(index.read_text().replace(shard.name, f"../{shard.name}"))
    assert "its own folder" in refusal(run("import", theirs, f"--output={tmp_path}/ours"))
