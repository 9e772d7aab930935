"""Hugging Face Marian models against `transformers` itself, on models built and trained here."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
import sentencepiece
from helpers import (
    PAIRS,
    ROOT,
    assert_close,
    corpus,
    flags,
    metrics,
    must_run,
    random_model,
    refusal,
    run,
)

from nmt_jax import Translator, UserError, storage
from nmt_jax.models.seq2seq import NEVER
from nmt_jax.store.loading import load_model
from nmt_jax.text.lines import read_lines

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# One worker builds the models and runs all of these.
pytestmark = pytest.mark.xdist_group("marian")
TAGGED = [(">>deu<< " + source, target) for source, target in PAIRS]
NEW_DOMAIN = [pair for pair in PAIRS if pair[0].startswith("Today")]


def write_tokenizer(folder, pairs, separate, tags):
    """As OPUS-MT's: two SentencePiece models, ids in their own order, and the padding last."""
    folder.mkdir(exist_ok=True)
    pieces = []
    for side, lines in zip(("source", "target"), zip(*pairs, strict=True), strict=True):
        with (folder / f"{side}.spm").open("wb") as file:
            options = {"vocab_size": 2200, "hard_vocab_limit": False, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(lines), model_writer=file, model_type="bpe", **options
            )
        processor = sentencepiece.SentencePieceProcessor(str(folder / f"{side}.spm"))
        pieces.append({processor.id_to_piece(id) for id in range(3, len(processor))})
    tables = pieces if separate else [pieces[0] | pieces[1] | tags]
    size = max(map(len, tables))
    for name, table in zip(("vocab.json", "target_vocab.json"), tables, strict=False):
        table = [
            "</s>",
            "<unk>",
            *sorted(table),
            *(f"<x{n}>" for n in range(size - len(table))),
            "<pad>",
        ]
        (folder / name).write_text(json.dumps({piece: id for id, piece in enumerate(table)}))
    files = [str(folder / name) for name in ("source.spm", "target.spm", "vocab.json")]
    extra = {"target_vocab_file": str(folder / "target_vocab.json")} if separate else {}
    tokenizer = transformers.MarianTokenizer(*files, separate_vocabs=separate, **extra)
    tokenizer.save_pretrained(folder)
    return tokenizer


def build_marian(folder, pairs, separate=False, steps=500, unseen=(), tags=frozenset()):
    tokenizer, sizes = write_tokenizer(folder, [*pairs, *unseen], separate, tags), {}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
    torch.manual_seed(0)
    pad = tokenizer.pad_token_id
    config = transformers.MarianConfig(
        **sizes,
        d_model=32,
        activation_function="swish",
        scale_embedding=True,
        init_std=0.1,
        vocab_size=pad + 1,
        pad_token_id=pad,
        decoder_start_token_id=pad,
        share_encoder_decoder_embeddings=not separate,
        forced_eos_token_id=None,
    )
    model, rng = transformers.MarianMTModel(config), np.random.default_rng(0)
    model.final_logits_bias.normal_(0, 0.3)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        sources, targets = zip(*(pairs[i] for i in rng.integers(len(pairs), size=12)), strict=True)
        batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == pad] = -100
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def check_agreement(theirs, ours, pairs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(theirs)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(theirs)
    translator, (sources, targets) = Translator.load(ours), zip(*pairs, strict=True)
    for score, source, target in zip(
        translator.score(sources, targets, as_is=True), sources, targets, strict=True
    ):
        batch = tokenizer(source, text_target=target, return_tensors="pt")
        assert score.ids == (batch["input_ids"][0].tolist(), batch["labels"][0].tolist())
        with torch.no_grad():
            expected = model(**batch).logits.log_softmax(-1).gather(-1, batch["labels"][..., None])
        assert_close(np.array(score.token_log_probs), expected.numpy().ravel(), 1e-4)
    banned = [[id] for id in translator.tokenizers.target.banned_ids()]
    generated = model.generate(
        **tokenizer(sources, padding=True, return_tensors="pt"),
        num_beams=1,
        max_new_tokens=30,
        forced_eos_token_id=None,
        bad_words_ids=banned,
    )
    found = translator.hypotheses(sources, beam_size=1, max_length=30, min_length=0, as_is=True)
    for (best,), ids in zip(found, generated.tolist(), strict=True):
        assert best.pieces[0][1] == [id for id in ids[1:] if id != tokenizer.pad_token_id]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        assert best.text == text or "broken_character" in best.warnings


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    """A Marian folder that has not been trained on NEW_DOMAIN, and its import."""
    folder = tmp_path_factory.mktemp("marian")
    seen = [pair for pair in TAGGED[:2000] if "Today" not in pair[0]]
    build_marian(folder / "theirs", seen, unseen=NEW_DOMAIN, tags={">>deu<<", ">>zho<<"})
    must_run("import", folder / "theirs", f"--output={folder}/ours")
    return folder / "theirs", folder / "ours"


def test_an_import_agrees_with_transformers_with_language_tags(marian):
    check_agreement(*marian, [*TAGGED[3000:3010], (">>zho<< Ｆull 你 width…", "Ein Hund.")])
    translator = Translator.load(marian[1])
    by_option = translator.score(["A dog."], ["Ein Hund."], target_language="de")
    assert by_option == translator.score([">>deu<< A dog."], ["Ein Hund."])
    with pytest.raises(UserError, match="give target_language"):
        translator.translate(["A dog."])
    with pytest.raises(UserError, match=r"no language tag >>due<<\. Did you mean >>deu<<"):
        translator.translate([">>due<< A dog."])


@pytest.mark.parametrize("separate", [False, True], ids=["en-zh", "zh-en-separate"])
def test_an_import_agrees_with_transformers_on_news(shared, tmp_path, separate):
    names = ["src.eng", "ref.zho-CN"][:: -1 if separate else 1]
    sides = [read_lines(shared / f"data/ntrex/newstest2019-{name}.txt") for name in names]
    pairs = list(zip(*sides, strict=True))
    build_marian(tmp_path / "theirs", pairs[:400], separate, steps=30)
    must_run("import", tmp_path / "theirs", f"--output={tmp_path}/ours")
    check_agreement(tmp_path / "theirs", tmp_path / "ours", pairs[1000:1016])
    must_run("export", f"--model={tmp_path}/ours", "--to=huggingface", f"--output={tmp_path}/back")
    check_agreement(tmp_path / "back", tmp_path / "ours", pairs[1000:1016])


def test_export_then_import_gives_the_same_weights(marian, tmp_path):
    must_run("export", f"--model={marian[1]}", "--to=huggingface", f"--output={tmp_path}/theirs")
    must_run("import", tmp_path / "theirs", f"--output={tmp_path}/ours")
    before, after = load_model(marian[1]), load_model(tmp_path / "ours")
    assert_close(after.params, before.params)
    assert (after.config, after.tokenizers) == (before.config, before.tokenizers)


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("tied", ["embeddings,softmax", "embeddings", "softmax", ""])
def test_a_model_of_ours_runs_in_transformers(trained, tmp_path, tied, norm):
    own = load_model(trained)
    settings = {"norm": norm, "layers": 1} | {
        f"tie_{x}": x in tied for x in ("embeddings", "softmax")
    }
    module, params = random_model(settings, own.tokenizers.target.size)
    dataclasses.replace(own, config=module.config, params=params).save(
        storage.as_path(tmp_path / "ours")
    )
    must_run(
        "export", f"--model={tmp_path}/ours", "--to=huggingface", f"--output={tmp_path}/theirs"
    )
    check_agreement(tmp_path / "theirs", tmp_path / "ours", PAIRS[:4])
    must_run("import", tmp_path / "theirs", f"--output={tmp_path}/back")
    assert_close(load_model(tmp_path / "back").params, params)


class NotATensor:
    pass


def test_pytorch_files_are_read_without_unpickling_objects(marian, tmp_path):
    theirs, ours = marian
    for path in theirs.iterdir():
        if path.suffix != ".safetensors":
            (tmp_path / path.name).write_bytes(path.read_bytes())
    state = transformers.MarianMTModel.from_pretrained(theirs).state_dict()
    path, command = tmp_path / "pytorch_model.bin", ("import", tmp_path, f"--output={tmp_path}/x")
    torch.save(state, path, _use_new_zipfile_serialization=False)
    assert "before PyTorch 1.6" in refusal(run(*command))
    torch.save(state | {"extra": NotATensor()}, path)
    assert "more than tensors" in refusal(run(*command))
    torch.save(state, path)
    must_run(*command)
    assert_close(load_model(tmp_path / "x").params, load_model(ours).params)


def test_a_name_is_fetched_through_the_hub_client(marian, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda x, **_: asked.append(x) or marian[0]
    )
    must_run("import", "Helsinki-NLP/opus-mt-zh-en", f"--output={tmp_path}/ours")
    assert set(asked) == {"Helsinki-NLP/opus-mt-zh-en"}
    assert_close(load_model(tmp_path / "ours").params, load_model(marian[1]).params)


def test_fine_tuning_an_import_raises_bleu_on_a_new_domain(marian, tmp_path):
    settings = corpus(tmp_path, NEW_DOMAIN[60:]) | corpus(tmp_path, NEW_DOMAIN[:60], "valid")
    settings |= {"init_from": marian[1], "data.target_language": "de"}
    must_run("train", f"--workdir={tmp_path}/run", *flags(settings))
    first, *_, last = metrics(tmp_path / "run")
    assert first["step"] == 0 and last["valid_bleu"] > first["valid_bleu"] + 1


@pytest.fixture
def published(marian, tmp_path):
    """An import of a folder with OPUS-MT's flaws: a stale output layer, and a padding that wins."""
    theirs = shutil.copytree(marian[0], tmp_path / "theirs")
    safetensors = pytest.importorskip("safetensors.numpy")
    tensors = safetensors.load_file(theirs / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.shared.weight"][::-1].copy()
    tensors["final_logits_bias"][0, -1] = 30
    safetensors.save_file(tensors, theirs / "model.safetensors", metadata={"format": "pt"})
    must_run("import", theirs, f"--output={tmp_path}/ours")
    return tmp_path / "ours"


def test_a_stale_output_layer_and_the_padding_logit_have_no_effect(marian, published, tmp_path):
    assert_close(load_model(published).params, load_model(marian[1]).params)
    must_run("export", f"--model={published}", "--to=huggingface", f"--output={tmp_path}/back")
    check_agreement(tmp_path / "back", published, TAGGED[3000:3004])
    files = corpus(tmp_path, TAGGED[:200]) | {
        "init_from": published,
        "train.max_steps": 2,
        "train.log_every": 1,
    }
    must_run("train", f"--workdir={tmp_path}/run", *flags(files | {"train.validate_every": 2}))
    assert metrics(tmp_path / "run")[-1]["loss"] < 5
    assert load_model(tmp_path / "run", 2).params["output_bias"][-1] == pytest.approx(NEVER)


def test_the_docs_ctranslate2_example_keeps_a_tag_whole(published, tmp_path, monkeypatch):
    pytest.importorskip("ctranslate2")
    monkeypatch.chdir(tmp_path)
    must_run("export", f"--model={published}", "--to=ctranslate2", "--output=models/ct2")
    code = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text("utf-8"), re.S
    )[1]
    line, names = ">>deu<< " + PAIRS[3000][0], {}
    exec(code, names)
    assert names["cut"](line)[0] == ">>deu<<"
    (result,) = names["translator"].translate_batch([names["cut"](line)], beam_size=1)
    assert [names["target"].decode(result.hypotheses[0])] == Translator.load(published).translate(
        [line], beam_size=1
    )


def test_punctuation_is_mapped_as_in_opus_mts_training_text(marian):
    translator, lines = (
        Translator.load(marian[1]),
        [">>deu<< “A dog”、《cat》【’】。", '>>deu<< "A dog","cat"[\'].'],
    )
    mapped, plain = (score.ids for score in translator.score(lines, ["a", "a"]))
    assert mapped == plain != translator.score(lines[:1], ["a"], as_is=True)[0].ids
    (found,) = translator.hypotheses([">>deu<< A dog。A cat。"])
    tag, stop = (translator.tokenizers.source.pieces.index(x) for x in (">>deu<<", "."))
    assert [(source[0], source[-2]) for source, _ in found[0].pieces] == [(tag, stop)] * 2
