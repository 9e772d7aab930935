import contextlib
import gc
import os
import shutil
import tempfile

# Before JAX starts. Workers and subprocesses inherit these, and so share compiled programs.
if "NMT_JAX_TEST_SCRATCH" not in os.environ:
    _own_scratch = os.environ["NMT_JAX_TEST_SCRATCH"] = tempfile.mkdtemp(prefix="nmt-jax-tests-")
    os.environ["XDG_CACHE_HOME"] = _own_scratch
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
        "--xla_cpu_opt_preset=FAST_COMPILE --xla_force_host_platform_device_count=2"
    )
else:
    _own_scratch = None

from pathlib import Path

import hypothesis
import jax
import portalocker
import pytest
from helpers import RNN, SMALL, STARTED, corpus, flags, must_run, train

from nmt_jax import Translator, runtime
from nmt_jax.data import synthetic
from nmt_jax.store.progress import Validation
from nmt_jax.training.validation import Scores, Validator

runtime.keep_freed_memory()
runtime.cache_compilations()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_unconfigure():
    if _own_scratch:
        shutil.rmtree(_own_scratch, ignore_errors=True)


def _shared_folder():
    return Path(os.environ.get("NMT_JAX_TEST_DATA", Path(__file__).parents[2] / "shared"))


def _fail_if_skipped(report):
    """With every extra installed and the data at hand, a skip can only hide something."""
    if report.skipped and os.environ.get("NMT_JAX_NO_SKIPS") and _shared_folder().is_dir():
        report.outcome, report.longrepr = "failed", f"A test may not be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.fixture(autouse=True, scope="module")
def drop_compiled_programs():
    """Each takes hundreds of memory mappings, and Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def end_started_processes():
    yield
    while STARTED:
        with contextlib.suppress(BrokenPipeError), STARTED.pop() as process:
            process.kill()


def _train_once(name, settings):
    workdir = Path(os.environ["NMT_JAX_TEST_SCRATCH"]) / name
    with portalocker.Lock(f"{workdir}.lock", timeout=600):
        if not (workdir / "done").exists():
            length = {"train.max_steps": 300, "train.validate_every": 150, "train.log_every": 50}
            must_run("train", f"--workdir={workdir}", *flags(SMALL | length | settings))
            (workdir / "done").touch()
    return workdir


@pytest.fixture(scope="session")
def trained():
    """The work directory of a small Transformer that has learned the built-in corpus."""
    return _train_once("transformer", {})


@pytest.fixture(scope="session")
def trained_rnn():
    return _train_once("rnn", RNN)


@pytest.fixture
def finished(tmp_path):
    """The work directory of a run of four steps, and its settings."""
    original = Path(os.environ["NMT_JAX_TEST_SCRATCH"]) / "finished"
    with portalocker.Lock(f"{original}.lock", timeout=600):
        settings = corpus(tmp_path) | {"train.checkpoint_every": 2}
        if not (original / "model/weights.npz").exists():
            assert train(original, settings).status == 0
    return shutil.copytree(original, tmp_path / "run"), settings


@pytest.fixture
def scripted(monkeypatch):
    """Makes validation give these BLEU scores in turn, with a loss that never improves."""

    def script(*scores):
        def validate(_, step, weights):
            return Scores(Validation(step, scores[step - 1], 1.0), {}, [])

        monkeypatch.setattr(Validator, "__call__", validate)
        return {"train.validate_every": 1, "train.max_steps": len(scores), "train.patience": 3}

    return script


@pytest.fixture(scope="session")
def translator(trained):
    return Translator.load(trained)


@pytest.fixture(scope="module")
def server(trained):
    """An HTTP client of a server that is ready."""
    from serving import client_of, service_for

    service = service_for(Translator.load(trained))
    service.get_ready()
    with client_of(service) as client:
        yield client


@pytest.fixture(scope="session")
def built_in(tmp_path_factory):
    """The built-in corpus's files, by names such as `test.en`."""
    folder = tmp_path_factory.mktemp("built-in")
    for name, content in synthetic.files().items():
        (folder / name).write_bytes(content)
    return {path.name: path for path in folder.iterdir()}


@pytest.fixture(scope="session")
def sources(built_in):
    return built_in["test.en"].read_text("utf-8").splitlines()


@pytest.fixture(scope="session")
def shared():
    folder = _shared_folder()
    if not (folder / "reference").is_dir():
        pytest.skip("the reference data is absent: NMT_JAX_TEST_DATA names its folder")
    return folder
