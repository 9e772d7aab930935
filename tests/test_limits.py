"""Work stays bounded whatever the options, and a mistake gets the right message."""

import gc
import json
import logging
import os
import pty
import shutil
import subprocess
import sys
import termios
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import xopen
from helpers import (
    PAIRS,
    ROOT,
    corpus,
    finish,
    must_run,
    random_model,
    refusal,
    run,
    start,
    tokens,
    train,
    train_command,
    write_lines,
)

from nmt_jax import Translator, UserError, runtime
from nmt_jax.decoding import loaded_models, windows
from nmt_jax.models import products
from nmt_jax.models.seq2seq import Seq2Seq
from nmt_jax.store.loading import load_model


def test_options_do_not_make_a_program_each(trained, caplog):
    translator = Translator.load(trained)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for k in range(1, 40):
            options = {"max_length": k, "min_length": k // 2, "max_length_ratio": 1.5 + k / 100}
            translator.translate(["A dog."], ["Ein"], batch_size=k, **options)
    assert caplog.text.count("Compiling jit(run)") == 1


def test_only_the_newest_programs_are_kept_in_memory_and_on_disk(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(loaded_models, "MOST_PROGRAMS", 2)
    monkeypatch.setattr(runtime, "MOST_COMPILED_BYTES", 25)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for age in range(5):
        path = write_lines(tmp_path / f"nmt-jax/compiled/{age}-cache", ["123456789"])
        os.utime(path, (100 - age, 0))
    made, jit = [], jax.jit
    monkeypatch.setattr(jax, "jit", lambda f, **_: made.append(weakref.ref(x := jit(f))) or x)
    double = loaded_models.LoadedModels([load_model(trained)], "auto").compile(
        lambda w, s, x: 2 * x
    )
    assert [double(None, np.ones((2, n))).sum() for n in range(1, 6)] == [4, 8, 12, 16, 20]
    gc.collect()
    assert [program() is not None for program in made] == [False] * 3 + [True] * 2
    assert sorted(x.name for x in path.parent.iterdir()) == ["0-cache", "1-cache"]


def test_threads_that_need_the_same_program_make_it_once(trained, monkeypatch):
    monkeypatch.setattr(runtime, "trim_compilation_cache", lambda: time.sleep(0.2))
    traces = []
    double = loaded_models.LoadedModels([load_model(trained)], "auto").compile(
        lambda w, s, x: traces.append(x) or 2 * x
    )
    with ThreadPoolExecutor(2) as pool:
        assert [x.sum() for x in pool.map(double, [None] * 2, [np.ones(2)] * 2)] == [4, 4]
    assert len(traces) == 1


def test_the_cache_of_a_wide_search_is_linear_in_its_beams():
    model, params = random_model()

    def size(beams):
        source = tokens([[[1, 2]]], 4)
        cache = jax.eval_shape(lambda: model.run(params, source, beams, 42, method=Seq2Seq.prepare))
        return sum(x.size for x in jax.tree.leaves((cache.decoding_states, cache.history.layers)))

    assert size(256) == 4 * size(64)


def test_attention_is_made_a_few_long_lines_at_a_time(translator, monkeypatch):
    sizes = []
    monkeypatch.setattr(translator.scorer, "attention", lambda x: sizes.append(len(x)) or iter(x))
    (score,) = translator.score(["dog " * 250], ["Hund"])
    assert len(list(translator.stream_attention([score] * 256))) == 256 and max(sizes) <= 5


def test_a_window_ends_when_its_text_is_long():
    assert list(map(len, windows.windows(["ab"] * 5, len, room=4))) == [2, 2, 1]


@pytest.mark.parametrize(
    ("item", "cause"), [(None, "not NoneType"), (b"A", "not bytes"), ("a\ud800", "lone surrogate")]
)
def test_what_is_not_text_is_refused_by_its_number(translator, item, cause):
    good, bad = ["A dog."] * 2, ["A dog.", item]
    for call, arguments in (
        (translator.translate, [bad]),
        (translator.hypotheses, [good, bad]),
        (translator.score, [bad, good]),
        (translator.score, [good, bad]),
    ):
        with pytest.raises(UserError, match=f"Line 2: .*{cause}"):
            call(*arguments)


def test_the_python_api_keeps_the_docs_promises(trained, translator):
    assert len(translator.attention(translator.hypotheses(["A dog.", ""], n_best=2))) == 2
    with pytest.raises(UserError, match="Item 1 must be a hypothesis or a score, not str"):
        translator.attention(["A dog."])
    assert Translator.load(trained, step="150").defaults == translator.defaults
    for arguments, message in (([trained, "x"], "step must be"), ([None], "Name a model")):
        with pytest.raises(UserError, match=message):
            Translator.load(*arguments)
    script = "import nmt_jax; nmt_jax.runtime.keep_freed_memory()"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("closing", "message"), [(">&-", "output is closed"), ("<&-", "input is closed")]
)
def test_a_closed_stream_gets_one_line(closing, message):
    command = f'"$0" decode.py --model=x {closing}'
    result = subprocess.run(
        ["sh", "-c", command, sys.executable], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and message in result.stderr


@pytest.mark.parametrize("change", [{"bleu_tokenizer": "spm"}, {"decode": 3}, {"model": {"x": 1}}])
def test_a_wrong_value_in_a_models_description_gets_one_line(trained, tmp_path, change):
    model = shutil.copytree(trained / "model", tmp_path / "model")
    description = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps(description | change))
    assert str(model) in refusal(run("decode", f"--model={model}"))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_every_compression_is_written_and_read(trained, tmp_path, suffix):
    output = tmp_path / f"attention.jsonl.{suffix}"
    must_run("decode", f"--model={trained}", "--attention", f"--output={output}", stdin="A dog.")
    with xopen.xopen(output, threads=0) as file:
        assert json.load(file)["attention"]
    must_run("plot", output, f"--output={tmp_path}/x.svg", "--layer=1", "--head=1")
    output.write_bytes(output.read_bytes()[:-20])
    assert "could not be unpacked" in refusal(run("vocab", f"--input={output}"))


def test_mistakes_in_paths_and_corpora_get_the_right_message(tmp_path):
    for arguments, message in [
        (["decode", "--model=x", f"--output={tmp_path}/new/"], "names a folder"),
        (["decode", "--model=x", f"--output={tmp_path}"], "names a folder"),
        (["decode", "--model=x", f"--output={tmp_path}/x.zip"], "can be plain"),
        (["decode", "--model=x", "--reference=-"], "only one of the inputs"),
        (["score", "--model=x", "--source=-", "--target=-"], "only one of the inputs"),
        (["train", "--config.optimizer.beta2=1"], "beta2 must be at most"),
    ]:
        assert message in refusal(run(*arguments))
    assert not any(tmp_path.iterdir())
    message = refusal(train(tmp_path / "run", corpus(tmp_path, PAIRS[:1] * 100)))
    assert "repeat only 1 different source" in message


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--verbose"],
        ["decode", "--model=x", "--nonsense"],
        ["train", "--config.data.dedup=1"],
    ],
)
def test_only_what_is_near_is_suggested(arguments):
    assert "Did you mean" not in refusal(run(*arguments))


def test_the_encoding_bar_is_cleared(tmp_path):
    terminal, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 200))
    settings = corpus(tmp_path) | {"data.max_length": 12}  # The run ends once it has encoded.
    finish(start(*train_command(tmp_path / "run", settings), stderr=device))
    written = os.read(terminal, 1 << 16).decode()
    left_on_screen = [line.rpartition("\r")[2] for line in written.split("\r\n")]
    assert "Encoding" in written and not any("Encoding" in line for line in left_on_screen)


def test_weights_in_16_bits_are_widened_one_at_a_time():
    def run(rows, matrices):
        def layers(_, rows):
            for matrix in matrices:
                rows = products.weights_first(rows, matrix, np.float32)
            return rows

        return jax.lax.fori_loop(0, rows.argmax(), layers, rows)

    matrices = [np.ones((256, 256), jax.numpy.bfloat16)] * 12
    program = jax.jit(run).lower(np.ones((4, 256), np.float32), matrices).compile()
    assert program.memory_analysis().temp_size_in_bytes < 3 * 256 * 256 * 4
