"""Other machines than this one, as far as stand-ins go."""

import ctypes
import errno
import grp
import os
import pwd
import re
import subprocess
import sys
import time
from unittest import mock

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import portalocker
import pytest
from helpers import ROOT, corpus, must_run, random_model, refusal, tokens, train, write_lines

from nmt_jax import UserError, hardware, runtime, storage
from nmt_jax.config import Config, build
from nmt_jax.data.batches import Batch
from nmt_jax.models.layers import Dense
from nmt_jax.training import step
from nmt_jax.training import workdir as workdirs


def test_a_user_and_group_with_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    monkeypatch.setattr(grp, "getgrgid", mock.Mock(side_effect=KeyError))
    for steps in (2, 4):
        assert train(tmp_path / "run", corpus(tmp_path) | {"train.max_steps": steps}).status == 0
    assert must_run("decode", f"--model={tmp_path}/run", "--step=2", stdin="A dog.").out


@pytest.mark.parametrize(("kind", "caches"), [(hardware.CPU, True), (hardware.ACCELERATOR, False)])
def test_hosts_that_compile_together_use_no_cache_of_their_own(monkeypatch, kind, caches):
    config = mock.Mock(values={"jax_compilation_cache_dir": None})
    monkeypatch.setattr(jax, "config", config)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(hardware, "current", lambda: kind)
    runtime.cache_compilations()
    assert config.update.called == caches


def test_a_bucket_that_orbax_cannot_write_is_refused_before_it_is_opened(monkeypatch):
    monkeypatch.setattr(storage, "as_path", None)
    monkeypatch.setattr(storage, "prepare_buckets", lambda paths: None)
    assert "only to disks and to gs://" in refusal(train("s3://stand-in/run", {}))


def test_a_buckets_listings_are_never_remembered(monkeypatch):
    class StandIn(fsspec.AbstractFileSystem):
        protocol, cachable = ("gs", "gcs"), False  # As gcsfs declares itself.

    def remembers():
        listings = StandIn().dircache
        listings["run/checkpoints"] = ["25"]
        return "run/checkpoints" in listings

    with mock.patch.dict(fsspec.config.conf, clear=True), mock.patch.dict(os.environ):
        storage.prepare_buckets(["runs/local"])
        assert remembers()
        storage.prepare_buckets(["gs://stand-in/run"])
        assert not remembers()


def test_without_file_locks_a_heartbeat_stands_in_and_outlives_an_outage(tmp_path, monkeypatch):
    no_locks = portalocker.LockException(OSError(errno.ENOLCK, "No locks available"))
    monkeypatch.setattr(portalocker, "lock", mock.Mock(side_effect=no_locks))
    monkeypatch.setattr(workdirs, "HEARTBEAT_SECONDS", 0.1)
    workdir = storage.as_path(tmp_path / "run")
    with workdirs.locked(workdir):
        with mock.patch.object(type(workdir), "write_text", side_effect=Exception("503")) as write:
            while write.call_count < 2:
                time.sleep(0.01)
        result = train(workdir, corpus(tmp_path))
    assert "has no file locks" in result.err and "Another run is using" in refusal(result)


@pytest.mark.parametrize(("dtype", "exact"), [(jnp.float32, True), (jnp.bfloat16, False)])
def test_an_accelerators_float32_step_asks_for_float32_products(dtype, exact, monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    (model, params), config = random_model({"layers": 1}), build(Config, {})
    rows = tokens([[[1, 2]]], 4)
    batch = jax.tree.map(lambda x: np.stack([x[None]] * 2), Batch(rows, rows, np.uint32([1])))
    update, state = (
        step.make_step(model.clone(dtype=dtype), config),
        step.initial_state(params, model, config),
    )
    program = update.lower(state, {}, batch, step.Controls.on_each_device(0, 0, 0)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products and {"HIGHEST" in line for line in products} == {exact}


def test_bias_and_norm_gradients_are_summed_in_float32():
    layer, rows = Dense(2, norm_epsilon=1e-5), 25_001  # bfloat16 cannot hold this number.
    norm = {"scale": np.ones(2, "f"), "bias": np.zeros(2, "f")}
    params = {"kernel": np.float32([[1, -1]]), "bias": np.zeros(2, "f"), "norm": norm}

    def gradient(layer):
        x = jnp.ones((rows, 1), jnp.bfloat16)
        return jax.jit(jax.grad(lambda p: layer.apply({"params": p}, x).sum(dtype="f")))(params)

    assert gradient(Dense(2))["bias"].tolist() == [rows, rows]
    assert [x.tolist() for x in gradient(layer)["norm"].values()] == [[rows, rows], [rows, -rows]]


@pytest.mark.parametrize(("status", "requeued"), [(143, True), (0, False), (1, False)])
def test_the_slurm_script_requeues_only_a_run_that_was_stopped(tmp_path, status, requeued):
    script = re.search(r"#!/bin/bash.*?(?=```)", (ROOT / "docs/clusters.md").read_text(), re.S)[0]
    for name, code in (("srun", status), ("scontrol", 0)):
        write_lines(tmp_path / name, ["#!/bin/sh", f'echo {name} "$@"', f"exit {code}"]).chmod(
            0o755
        )
    cores = re.search(r"#SBATCH.*--cpus-per-task=(\d+)", script)[1]
    env = {"PATH": f"{tmp_path}:/bin", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": cores}
    result = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert f"srun --cpus-per-task={cores} nmt-jax train" in result.stdout
    assert ("scontrol requeue 7" in result.stdout) == requeued
    assert result.returncode == (0 if requeued else status)


@pytest.mark.parametrize(
    ("plugin", "platforms", "tuned"),
    [(None, "", True), ("jax_plugins", "", False), ("libtpu", "cpu", True)],
)
def test_the_allocator_is_tuned_only_for_the_cpu(monkeypatch, plugin, platforms, tuned):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr(runtime.platform, "libc_ver", lambda: ("glibc", ""))
    with (
        mock.patch.object(hardware.importlib.util, "find_spec", lambda name: name == plugin),
        mock.patch.object(ctypes, "CDLL") as libc,
    ):
        runtime.keep_freed_memory()
    assert libc.called == tuned


def test_decoding_leaves_room_on_a_gpu_and_says_who_else_may_have_it(monkeypatch):
    script = (
        "import os; from nmt_jax.cli import main\n"
        "main.run = lambda _: print(os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE')) or 0\n"
        "main.main()"
    )
    for command, setting in (("decode", b"false\n"), ("train", b"None\n")):
        assert subprocess.check_output([sys.executable, "-c", script, command], cwd=ROOT) == setting
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    with pytest.raises(UserError, match="such as a training run"), runtime.on_out_of_memory(""):
        raise ValueError("RESOURCE_EXHAUSTED: Out of memory")
