"""What a release stored must open in every later one. Never change the files in `stored/`."""

import json
import re
import shutil

import pytest
from helpers import ROOT, checkpoint_steps, flags, metrics, must_run, refusal, run

from nmt_jax import Translator
from nmt_jax.store.layout import FORMAT_VERSION

STORED = ROOT / "tests/stored"
RUNS = sorted(str(path.parent.relative_to(STORED)) for path in STORED.glob("*/*/expected.json"))


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """A copy of a run, in the folder that its corpus's paths start from."""
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    return json.loads((tmp_path / "copy/expected.json").read_bytes())


def test_the_current_version_has_stored_runs():
    assert any(name.startswith(f"version-{FORMAT_VERSION}/") for name in RUNS)


@pytest.mark.parametrize("stored", RUNS, indirect=True)
def test_a_stored_model_and_checkpoint_give_their_old_numbers_and_resume(stored, tmp_path):
    for step in (None, stored["step"]):
        (score,) = Translator.load("run", step).score([stored["source"]], [stored["target"]])
        assert score.token_log_probs == pytest.approx(stored["token_log_probs"], abs=1e-4)
    longer = stored["settings"] | {
        "train.max_steps": stored["step"] + 3,
        "train.validate_every": 100,
    }
    must_run("train", "--workdir=run", *flags(longer))
    assert checkpoint_steps(tmp_path / "copy/run")[-1] == stored["step"] + 3
    assert metrics(tmp_path / "copy/run")[-1]["loss"] == pytest.approx(
        stored["next_loss"], abs=1e-3
    )


@pytest.mark.parametrize("stored", RUNS[:1], indirect=True)
@pytest.mark.parametrize(
    "file", ["model/model.json", "run.json", "checkpoints/*/_CHECKPOINT_METADATA"]
)
def test_a_newer_version_is_refused(stored, tmp_path, file):
    (path,) = (tmp_path / "copy/run").glob(file)
    path.write_text(re.sub(r'"format_version": \d+', '"format_version": 99', path.read_text()))
    command = (
        ["decode", "--model=run"]
        if "model" in file
        else ["train", "--workdir=run", *flags(stored["settings"])]
    )
    assert "format version 99" in refusal(run(*command))
    assert checkpoint_steps(tmp_path / "copy/run") == [stored["step"]]
