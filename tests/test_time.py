"""Estimates of a run's end, `train.time` and `--dry_run`. The clocks here are made up."""

import itertools
import json
import re
import shutil
import types

import hypothesis
import pytest
from helpers import (
    PAIRS,
    assert_close,
    corpus,
    flags,
    last_weights,
    metrics,
    must_run,
    refusal,
    run,
    train,
    train_command,
)
from hypothesis import strategies as st

from nmt_jax import UserError, storage
from nmt_jax.config import Config, build, recipes
from nmt_jax.data.corpus import locate_corpus
from nmt_jax.data.survey import Survey
from nmt_jax.store.loading import load_model
from nmt_jax.training import loop, pace
from nmt_jax.training.budget import fitted_recipe, recipe_in_time


@pytest.fixture
def clock(monkeypatch):
    """Only updates take time: as many seconds as `clock.costs` gives for each in turn."""
    clock, make_step = types.SimpleNamespace(now=0.0, costs=itertools.repeat(1.0)), loop.make_step

    def timed_step(*arguments):
        def update(*inputs):
            clock.now += next(clock.costs)
            return step(*inputs)

        update.lower = (step := make_step(*arguments)).lower
        return update

    reading = types.SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    for module in ("loop", "pace", "start"):
        monkeypatch.setattr(f"nmt_jax.training.{module}.time", reading)
    monkeypatch.setattr(loop, "make_step", timed_step)
    return clock


def test_a_timed_run_keeps_time_as_the_machine_slows_and_resumes_exactly(clock, tmp_path):
    settings = corpus(tmp_path) | {
        "train.time": "2m",
        "train.max_steps": 1000,
        "train.log_every": 20,
    }
    settings |= {"train.validate_every": 50}
    clock.costs = itertools.chain([1.0] * 20, itertools.repeat(1.5))
    assert train(tmp_path / "run", settings).status == 0
    assert clock.now == pytest.approx(120, rel=0.03)
    assert (
        metrics(tmp_path / "run")[-1]["learning_rate"]
        < 0.05 * metrics(tmp_path / "run")[1]["learning_rate"]
    )
    assert "raise train.time" in train(tmp_path / "run", settings).err

    shutil.rmtree(tmp_path / f"run/checkpoints/{metrics(tmp_path / 'run')[-1]['step']}")
    for name, cost in (("fast", 0.1), ("slow", 9.0)):
        clock.costs = itertools.repeat(cost)
        assert (
            "from step 50"
            in train(shutil.copytree(tmp_path / "run", tmp_path / name), settings).err
        )
    assert_close(last_weights(tmp_path / "fast"), last_weights(tmp_path / "slow"))
    assert json.loads((tmp_path / "run/run.json").read_text())["recipe"]["transformer"] == "tiny"


def test_a_dry_run_reports_and_leaves_nothing(clock, tmp_path):
    settings = corpus(tmp_path / "data") | {
        "train.max_steps": 259_200,
        "train.validate_every": 10**6,
    }
    log = run(*train_command(tmp_path / "run", settings), "--dry_run").err
    assert "Recipe for 200 pairs" in log and "kept 190 pairs" in log
    assert "should end in 3.0 days" in log and "--config.train.time" in log
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_every_record_in_the_log_says_when_the_run_ends(clock, tmp_path):
    log = train(tmp_path / "run", corpus(tmp_path) | {"train.log_every": 1}).err
    left = list(map(int, re.findall(r"tokens/s; ends in (\d+) s, at \d\d:\d\d", log)))
    assert [x - left[2] for x in left[:3]] == [2, 1, 0] and left[3] == 0


@hypothesis.given(st.integers(100, 10**8), st.floats(11, 20))
@hypothesis.settings(max_examples=15)
def test_more_time_never_gets_a_smaller_model_nor_a_larger_one_than_the_corpus(pairs, digits):
    own, sizes = recipes.recipe_for(pairs), list(recipes.TRANSFORMERS)
    less, more = (fitted_recipe(own, {}, 10**x, 20 * pairs) for x in (digits, digits + 1))
    assert (
        sizes.index(less.transformer)
        <= sizes.index(more.transformer)
        <= sizes.index(own.transformer)
    )
    assert less.dropout <= own.dropout and 1024 <= less.batch_tokens <= 32_768


def test_only_a_short_run_samples_its_softmax():
    def sampled(operations, **chosen):
        return fitted_recipe(recipes.recipe_for(440_000), chosen, operations, 2e7).sampled_vocab

    assert sampled(1e14) == 4096 and sampled(1e14, **{"data.vocab_size": 8000}) == 2816
    assert not sampled(1e18)


def test_only_a_transformer_side_gets_relative_positions():
    chosen = {"model.encoder.kind": "bidirectional"}
    recipe = fitted_recipe(recipes.recipe_for(440_000), chosen, 1e14, 2e7, may_part=True)
    model = recipes.complete(chosen, recipe).model
    assert (model.encoder.positions, model.decoder.positions) == ("none", "relative")


def test_a_short_run_between_two_scripts_gives_the_target_its_own_pieces(tmp_path):
    def recipe(name, pairs, seconds, **chosen):
        data = build(Config, corpus(tmp_path / name, pairs)).data
        survey = Survey(locate_corpus(data, storage.as_path(tmp_path)))
        return recipe_in_time(recipes.RECIPES[0], chosen, survey, seconds)

    cyrillic = {code: code - ord("a") + 0x430 for code in range(ord("a"), ord("z") + 1)}
    pairs = [(source.translate(cyrillic), target) for source, target in PAIRS[:200]]
    assert recipe("two", pairs, 1e-4).target_vocab_size == 1000
    assert not recipe("two", pairs, 1e6).target_vocab_size
    assert not recipe("two", pairs, 1e-4, **{"model.tie_embeddings": True}).target_vocab_size
    assert not recipe("one", PAIRS[:200], 1e-4).target_vocab_size

    settings = corpus(tmp_path / "two", pairs) | {"data.target_vocab_size": 310}
    assert train(tmp_path / "run", settings).status == 0
    source, target = load_model(tmp_path / "run").tokenizers
    assert (source.size, target.size) == (330, 310)
    assert chr(0x434) in source.pieces and chr(0x434) not in target.pieces
    assert train(tmp_path / "run", settings | {"train.max_steps": 6}).status == 0
    other = train(tmp_path / "run", settings | {"data.target_vocab_size": 320})
    assert "data.target_vocab_size = 310, not 320" in refusal(other)
    tuning = corpus(tmp_path / "two", pairs) | {"init_from": tmp_path / "run", "train.max_steps": 1}
    tuning |= {"train.batch_tokens": 256, "train.sampled_vocab": 200}
    must_run("train", f"--workdir={tmp_path}/tuned", *flags(tuning))


def test_times_are_read_as_people_type_them():
    for typed in ("90m", "1h30m", "1.5h", "90 minutes", "1H 30Min", "5400s"):
        assert build(Config, {"train.time": typed}).train.seconds == 5400
    for typed in ("90", "0m", "-5m", "1:30", "1h30", "2 months"):
        with pytest.raises(UserError, match="must be like 90m"):
            build(Config, {"train.time": typed})
    assert list(map(pace.duration, (59, 5400, 9000))) == ["59 s", "90 min", "2.5 h"]
