"""The decode and score commands."""

import dataclasses
import gzip
import os
import pty
import re
import shutil
import signal
import subprocess
import termios

import numpy as np
import pytest
import sacrebleu
from helpers import finish, metrics, must_run, refusal, run, start, wait_until, write_lines

from nmt_jax import Translator, UserError, storage
from nmt_jax.decoding import searcher, windows
from nmt_jax.store.loading import load_model
from nmt_jax.text.subwords import train_sentencepieces


@pytest.fixture
def decode(trained):
    return lambda *flags, stdin=b"": run("decode", f"--model={trained}", *flags, stdin=stdin)


def as_text(lines):
    return "".join(line + "\n" for line in lines)


def biased(trained, folder, pieces):
    """A copy of the model that is keen on these pieces."""
    model = load_model(trained)
    for piece in pieces:
        model.params["output_bias"][model.tokenizers.target.pieces.index(piece)] += 50
    model.save(storage.as_path(folder))
    return f"--model={folder}"


def test_n_lines_in_n_lines_out_by_file_pipe_and_python(decode, translator, sources, tmp_path):
    lines = [sources[0], "", "a\rb\u2028c\x85d\fe\0f\tg", " ", sources[1], "你好 🐕 </s>", ""]
    expected = translator.translate(lines)
    assert [bool(text.strip()) for text in expected] == [bool(line.strip()) for line in lines]
    assert [expected[0], expected[4]] == translator.translate(sources[:2])
    assert decode(stdin=as_text(lines)).out == as_text(expected)
    records = decode("--format=jsonl", stdin=as_text(lines)).records
    assert [record["translation"] for record in records] == expected
    untidy, output = tmp_path / "my 文本.gz", tmp_path / "new/out.gz"
    untidy.write_bytes(
        gzip.compress(("\ufeff" + "\r\n".join(lines) + "\r\n").replace("the ", "the  ").encode())
    )
    assert decode(f"--input={untidy}", f"--output={output}").out == ""
    assert gzip.decompress(output.read_bytes()).decode() == as_text(expected)


def test_empty_and_blank_input_never_reach_the_model(decode, tmp_path, monkeypatch):
    monkeypatch.setattr(searcher, "search", None)
    empty, output = write_lines(tmp_path / "empty", []), tmp_path / "out"
    assert decode(f"--input={empty}", f"--output={output}").status == 0
    assert output.read_bytes() == b""
    assert decode(stdin="\n \n2024\n").out == "\n \n2024\n"


def test_a_model_keen_on_line_breaks_and_spaces_still_gives_one_line_of_text(trained, tmp_path):
    model = biased(trained, tmp_path, ["<0x0A>", "<0x0D>", "<0x20>", "▁", "</s>", "<unk>"])
    for beam in (1, 50):
        flags = f"--beam_size={beam}", f"--n_best={beam}", "--format=jsonl"
        (record,) = must_run("decode", model, *flags, stdin="A dog.").records
        texts = [hypothesis["text"] for hypothesis in record["hypotheses"]]
        assert texts and all(x.strip() and x.isprintable() and "⁇" not in x for x in texts)
    assert must_run("decode", model, "--min_length=0", "--beam_size=50", stdin="A.").out == "\n"


def test_input_past_a_limit_is_refused_before_the_model_is_loaded(tmp_path):
    path = write_lines(tmp_path / "long", ["A dog.", "x" * 100_001])
    message = refusal(run("decode", "--model=nowhere", f"--input={path}"))
    assert "long, line 2" in message and "100,000" in message
    assert "at most 256" in refusal(run("decode", "--model=nowhere", "--beam_size=1000000"))
    assert "Did you mean --beam_size?" in refusal(run("decode", "--model=x", "--beamsize=2"))


def test_neither_batch_size_nor_neighbours_change_a_translation(decode, sources):
    lines = [*sources[:30], " ".join(sources[:3]), "dog"]
    together = decode(stdin=as_text(lines)).out.splitlines()
    assert decode("--batch_size=1", stdin=as_text(lines[::-1])).out.splitlines() == together[::-1]


def test_n_best_is_distinct_ranked_and_agrees_with_score(decode, trained, sources, tmp_path):
    (record,) = decode("--n_best=4", stdin=sources[0]).records
    texts, scores = ([h[key] for h in record["hypotheses"]] for key in ("text", "score"))
    assert len(set(texts)) == 4 and scores == sorted(scores, reverse=True)
    files = write_lines(tmp_path / "s", sources[:1] * 4), write_lines(tmp_path / "t", texts)
    command = "score", f"--model={trained}", f"--source={files[0]}", f"--target={files[1]}"
    result = must_run(*command, "--format=jsonl")
    log_probs = [x["log_prob"] for x in result.records]
    assert log_probs == pytest.approx([h["log_prob"] for h in record["hypotheses"]], abs=1e-4)
    assert log_probs == pytest.approx([sum(x["token_log_probs"]) for x in result.records])
    assert log_probs == pytest.approx(list(map(float, must_run(*command).out.split())), abs=1e-5)
    assert "perplexity" in result.err
    assert "beam_size must be at least" in refusal(decode("--n_best=4", "--beam_size=2"))


def test_a_pipe_is_answered_line_by_line_and_may_close_early(trained, translator, sources):
    process = start("decode", f"--model={trained}", stdin=subprocess.PIPE, env={"LC_ALL": "C"})
    for line in sources[:3]:
        process.stdin.write(line.encode() + b"\n")
        process.stdin.flush()
        assert process.stdout.readline().decode() == translator.translate([line])[0] + "\n"
    process.stdout.close()
    process.stdin.write(b"A dog.\n")
    process.stdin.flush()
    assert process.wait(60) == 0 and process.stderr.read() == b""


def test_a_long_file_goes_through_in_windows(decode, sources, tmp_path, monkeypatch):
    sizes, search = [], searcher.Searcher.__call__
    monkeypatch.setattr(windows, "MOST_LINES", 64)

    def counted(self, queries, **options):
        sizes.extend([len(queries)] if queries else [])
        return search(self, queries, **options)

    monkeypatch.setattr(searcher.Searcher, "__call__", counted)
    from_file = decode(f"--input={write_lines(tmp_path / 'in', sources[:192])}").out
    assert sizes == [64] * 3
    assert decode(stdin=as_text(sources[:192])).out == from_file and max(sizes) == 64


def test_a_terminal_shows_a_progress_bar(trained, built_in):
    terminal, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    result = finish(
        start("decode", f"--model={trained}", f"--input={built_in['test.en']}", stderr=device)
    )
    assert b"/200 [" in os.read(terminal, 4096) and result.out.count("\n") == 200


def test_an_existing_output_outlives_a_failure_and_an_interruption(decode, trained, tmp_path):
    output = write_lines(tmp_path / "out", ["precious"])
    assert "line 2" in refusal(decode(f"--output={output}", stdin=b"A dog.\n\xff\n"))
    assert "is also an input" in refusal(decode(f"--input={output}", f"--output={tmp_path}/./out"))
    process = start("decode", f"--model={trained}", f"--output={output}", stdin=subprocess.PIPE)
    wait_until(lambda: list(tmp_path.glob(".*.partial")), process)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 128 + signal.SIGTERM
    assert output.read_text() == "precious\n" and list(tmp_path.iterdir()) == [output]


def test_bleu_is_sacrebleus_and_agrees_with_validation(decode, trained, built_in):
    reference = built_in["valid.de"]
    result = decode(f"--input={built_in['valid.en']}", f"--reference={reference}")
    bleu = sacrebleu.corpus_bleu(
        result.out.splitlines(), [reference.read_text("utf-8").splitlines()]
    )
    assert re.search(rf"BLEU\|nrefs:1\|.*tok:13a.* = {bleu.score:.2f} ", result.err)
    assert "chrF2|" in result.err
    assert max(x.get("valid_bleu", 0) for x in metrics(trained)) == pytest.approx(bleu.score)


@pytest.mark.parametrize(("text", "name"), [("狗看见了猫。", "zh"), ("犬が猫を見た。", "char")])
def test_references_choose_their_tokenizer_and_must_match_the_input(decode, tmp_path, text, name):
    path = write_lines(tmp_path / "reference", [text, ""])
    assert re.search(
        rf"nrefs:2\|.*tok:{name}", decode(f"--reference={path},{path}", stdin="A.").err
    )
    assert "tok:none" in decode(f"--reference={path}", "--bleu_tokenizer=none", stdin="A.").err
    message = refusal(decode(f"--reference={path}", stdin="A.\nB.\nC.\n"))
    assert f"Standard input has 3 lines but {path} has 2" in message


def test_ensembles_and_averages_need_the_same_vocabulary(trained, trained_rnn, sources, tmp_path):
    result = must_run("decode", f"--model={trained},{trained_rnn}", stdin=as_text(sources[:2]))
    assert result.out.count(".\n") == 2
    model = load_model(trained)
    size = model.tokenizers.source.size
    other = train_sentencepieces([f"{n * 7919} {n}x{n}" for n in range(3000)], size)
    assert other.size == size
    dataclasses.replace(model, tokenizers=model.tokenizers._replace(target=other)).save(
        storage.as_path(tmp_path / "other")
    )
    both = f"--model={trained}/model,{tmp_path}/other"
    assert "different target vocabularies" in refusal(run("decode", both))
    assert "different target vocabularies" in refusal(
        run("average", both, f"--output={tmp_path}/x")
    )


def test_a_moved_model_translates_and_a_damaged_one_says_so(trained, translator, sources, tmp_path):
    moved = shutil.copytree(trained / "model", tmp_path / "moved")
    assert all(str(trained).encode() not in path.read_bytes() for path in moved.iterdir())
    out = must_run("decode", f"--model={moved}", stdin=sources[0]).out
    assert out == as_text(translator.translate(sources[:1]))
    for name in ("weights.npz", "source.model", "model.json"):
        (moved / name).write_bytes((moved / name).read_bytes()[:-100])
        assert re.search("damaged|not valid JSON", refusal(run("decode", f"--model={moved}")))


def test_step_picks_a_checkpoint(decode, sources):
    early, late = (decode(f"--step={n}", "--format=jsonl", stdin=sources[0]) for n in (150, 300))
    assert early.status == late.status == 0 and early.out != late.out
    assert "has checkpoints at 150, 300, not at 7" in refusal(decode("--step=7"))


def test_prefixes_sampling_and_bfloat16_from_the_command(decode, sources, tmp_path):
    prefixes = write_lines(tmp_path / "prefixes", ["Vielleicht hat", ""])
    first, second = decode(f"--prefix={prefixes}", stdin=as_text(sources[:2])).out.splitlines()
    assert first.startswith("Vielleicht hat")
    assert decode("--dtype=bfloat16", stdin=sources[1]).out == second + "\n"
    assert decode("--method=mbr", "--temperature=0.3", stdin=sources[1]).out == second + "\n"
    assert "top_k is for method=sample or mbr" in refusal(decode("--top_k=3"))


def test_the_python_api_checks_its_arguments(translator):
    with pytest.raises(UserError, match="list of sentences"):
        translator.translate("A dog.")
    with pytest.raises(UserError, match="Did you mean beam_size"):
        translator.translate(["A dog."], beam=3)
    with pytest.raises(UserError, match="2 sources but 1 targets"):
        translator.score(["a", "b"], ["c"])
    with pytest.raises(UserError, match="no model at nowhere"):
        Translator.load("nowhere")
    assert translator.translate([]) == translator.score([], []) == []
    assert np.isfinite(translator.score([""], [""])[0].log_prob)
