"""vocab, average, attention output and plot."""

import json

import numpy as np
import pytest
from helpers import assert_close, must_run, refusal, run, write_lines

from nmt_jax import plots
from nmt_jax.store.loading import load_model


def test_vocab_orders_by_count_and_then_by_descending_token(tmp_path):
    text = "b a c\r\n\nA a b 你\n"
    assert must_run("vocab", stdin=text).out == "b\t2\na\t2\n你\t1\nc\t1\nA\t1\n"
    assert must_run("vocab", "--lowercase", "--min_count=2", stdin=text).out == "a\t3\nb\t2\n"
    assert must_run("vocab", "--characters", "--max_size=1", stdin="ab bc").out == "b\t2\n"
    codes = write_lines(tmp_path / "codes", ["#version: 0.2", "a b"])
    assert must_run("vocab", f"--bpe_codes={codes}", stdin="abc c").out == "c\t2\nab@@\t1\n"


def test_average_is_the_mean_of_checkpoints(trained, trained_rnn, sources, tmp_path):
    must_run("average", f"--model={trained}", f"--output={tmp_path}/mean")
    early, late = (load_model(trained, step).weights for step in (150, 300))
    expected = {path: (early[path] + late[path]) / 2 for path in early}
    assert_close(load_model(tmp_path / "mean").weights, expected, 1e-6)
    assert must_run("decode", f"--model={tmp_path}/mean", stdin=sources[0]).out.strip()
    output = f"--output={tmp_path}/other"
    assert "two or more" in refusal(run("average", f"--model={trained}", "--last=1", output))
    assert "differ in model." in refusal(run("average", f"--model={trained},{trained_rnn}", output))


def test_attention_from_decoding_equals_that_from_scoring(trained, trained_rnn, sources, tmp_path):
    for model, kinds in ((trained, {"cross", "encoder", "decoder"}), (trained_rnn, {"cross"})):
        decoded, blank = must_run(
            "decode", f"--model={model}", "--attention", stdin=sources[0] + "\n\n"
        ).records
        source = write_lines(tmp_path / "source", sources[:1])
        target = write_lines(tmp_path / "target", [decoded["translation"]])
        files = f"--source={source}", f"--target={target}"
        (scored,) = must_run("score", f"--model={model}", *files, "--attention").records
        assert decoded["attention"] == scored["attention"] and blank["attention"] == []
        (one,) = decoded["attention"]
        assert set(one) == {"source_tokens", "target_tokens", *kinds}
        assert np.shape(one["cross"])[2:] == (len(one["target_tokens"]), len(one["source_tokens"]))
        np.testing.assert_allclose(np.sum(one["cross"], -1), 1, atol=1e-3)
    assert "ensemble" in refusal(run("decode", f"--model={trained},{trained_rnn}", "--attention"))


@pytest.fixture
def attention_file(tmp_path):
    weights = np.full((2, 3, 2, 3), 1 / 3).tolist()
    one = {
        "source_tokens": ["你好", r"$\frac{$", "<b>"],
        "target_tokens": ["a", "b"],
        "cross": weights,
    }
    return write_lines(tmp_path / "attention.jsonl", [json.dumps({"attention": [one]})])


def test_plot_draws_each_layer_and_head_with_tokens_as_plain_text(
    attention_file, tmp_path, monkeypatch
):
    figures, save = [], plots.save
    monkeypatch.setattr(
        plots, "save", lambda figure, path: figures.append(figure) or save(figure, path)
    )
    must_run("plot", attention_file, f"--output={tmp_path}/all.png")
    must_run("plot", attention_file, f"--output={tmp_path}/one.svg", "--layer=2", "--head=mean")
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
    assert len(figures[0].axes) == 2 * 3 + 1
    axes = figures[1].axes[0]
    assert axes.get_title() == "layer 2, head mean"
    assert [label.get_text() for label in axes.get_xticklabels()] == ["你\n好", r"$\frac{$", "<b>"]
    for option, message in (("--head=4", "from 1 to 3"), ("--line=2", "has no line 2")):
        assert message in refusal(run("plot", attention_file, f"--output={tmp_path}/x.png", option))


def test_a_missing_chinese_font_is_named(attention_file, tmp_path, monkeypatch):
    monkeypatch.setattr(plots.font_manager, "findSystemFonts", list)
    assert "fonts-noto-cjk" in must_run("plot", attention_file, f"--output={tmp_path}/x.png").err


def test_plot_draws_a_learning_curve(trained, tmp_path):
    must_run("plot", trained, f"--output={tmp_path}/curve.svg")
    assert "validation BLEU" in (tmp_path / "curve.svg").read_text()
