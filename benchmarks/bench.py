"""What the suites share: running programs, and the corpora and models that they are timed on."""

import contextlib
import dataclasses
import functools
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from nmt_jax.config import Settings
from nmt_jax.text.lines import read_lines
from nmt_jax.text.subwords import SentencePieces, train_sentencepieces

ROOT = Path(__file__).parents[1]
T5 = "google-t5/t5-small"
NMT_JAX = (sys.executable, "-c", "from nmt_jax.cli.main import main; main()")
SIDE_BY_SIDE = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_FIND = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
_LEAST_FREE_BYTES = 1 << 30
# Our commands do this for themselves, and it helps the peers as much.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_ARENA_MAX": "1",
}


def flags(settings: Settings) -> list[str]:
    return [f"--config.{name}={value}" for name, value in settings.items()]


def write_lines(path: Path, lines: Iterable[str]) -> Path:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(line + "\n" for line in lines)
    return path


def repeated(lines: Iterable[str], count: int) -> Iterator[str]:
    return itertools.islice(itertools.cycle(lines), count)


def _shown(figure: float) -> str:
    return f"{figure:,.{0 if figure >= 100 else 2}f}"


class Process:
    """A program in a process group of its own, since peers' workers outlive their parents."""

    def __init__(self, *command: Any, env: dict[str, str] | None = None, stdin: Any = None) -> None:
        self._started, self.peak_bytes, self.log = time.perf_counter(), 0, list[str]()
        self.is_out_of_memory = False
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        self._process = subprocess.Popen(
            list(map(str, command)),
            stdin=stdin or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | (env or {}),
            start_new_session=True,
        )
        self.pid = self._process.pid
        threading.Thread(target=self._watch_memory, daemon=True).start()

    def _watch_memory(self) -> None:
        """Mapped files are left out, as the system can drop their pages at any time."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            while True:
                memory = process.memory_info()
                self.peak_bytes = max(self.peak_bytes, memory.rss - getattr(memory, "shared", 0))
                if psutil.virtual_memory().available < _LEAST_FREE_BYTES:
                    self.is_out_of_memory = True
                    process.kill()
                time.sleep(0.05)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def lines(self) -> Iterator[str]:
        for line in self._process.stdout or ():
            self.log.append(line)
            yield line
        if self._process.wait():
            if self.is_out_of_memory:
                raise MemoryError
            raise RuntimeError(f"{self._process.args!r} failed:\n{''.join(self.log[-20:])}")

    def seconds_until(self, text: str) -> float:
        return next(self.seconds for line in self.lines() if text in line)

    def tell(self, line: str) -> None:
        print(line, file=self._process.stdin, flush=True)

    def terminate(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self._process.terminate()
        self.log += self._process.stdout or ()
        return self._process.wait()

    def finish(self) -> float:
        """Waits for the end, and returns the seconds since the start."""
        list(self.lines())
        return self.seconds

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()


def seconds_for(*command: Any, **options: Any) -> float:
    with Process(*command, **options) as process:
        return process.finish()


@dataclasses.dataclass
class Bench:
    data: Path
    scratch: Path
    peer_python: Path
    only: str
    given_model: Path | None

    def wants(self, row: str) -> bool:
        return self.only in row

    @staticmethod
    def report(row: str, ours: float, unit: str, **peers: float) -> None:
        """Ratios are ours over the peer's."""
        against = "".join(f"; {k} {_shown(v)}, ratio {ours / v:.2f}" for k, v in peers.items())
        print(f"  {row}: {_shown(ours)} {unit}{against}", flush=True)

    @functools.cached_property
    def device(self) -> str:
        # Asked in another process, so that this one holds no memory on an accelerator.
        ask = "import jax; print(jax.devices()[0].device_kind)"
        return subprocess.check_output([sys.executable, "-c", ask], text=True).strip()

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    def has_peer(self, module: str) -> bool:
        check = [str(self.peer_python), "-c", _FIND, module]
        if self.peer_python.exists() and not subprocess.run(check, capture_output=True).returncode:
            return True
        print(f"  ({module} is not installed for {self.peer_python}: run `make peers`)")
        return False

    def text(self, name: str) -> list[str]:
        return list(read_lines(self.data / name))

    @functools.cached_property
    def wmt(self) -> dict[str, list[str]]:
        return {side: self.text(f"wmt-sample/train.{side}.gz") for side in ("en", "de")}

    @functools.cached_property
    def wmt_pieces(self) -> SentencePieces:
        pieces = train_sentencepieces(self.wmt["en"] + self.wmt["de"], 32_000)
        (self.scratch / "wmt.model").write_bytes(pieces.model)
        return pieces

    def wmt_corpus(self, pairs: int) -> Settings:
        """The settings that train on the WMT sample, repeated."""
        settings = {}
        for role, side in (("source", "en"), ("target", "de")):
            for part, count in (("train", pairs), ("valid", 4)):
                path = settings[f"data.{part}_{role}"] = self.scratch / f"wmt-{count}.{side}"
                if not path.exists():
                    write_lines(path.with_suffix(".new"), repeated(self.wmt[side], count)).rename(
                        path
                    )
        return settings

    def trained(self, name: str, *arguments: str) -> Path:
        """The work directory of a run. One that is already finished returns at once."""
        seconds_for(*NMT_JAX, "train", f"--workdir={self.scratch / name}", *arguments)
        return self.scratch / name

    @functools.cached_property
    def multi30k_model(self) -> Path:
        local_copy = f"--config.data.dir={self.data}/multi30k"
        return self.given_model or self.trained("multi30k", "--config=multi30k", local_copy)

    @functools.cached_property
    def t5(self) -> Path:
        if not (directory := self.scratch / "t5").exists():
            seconds_for(*NMT_JAX, "import", T5, f"--output={directory}")
        return directory

    @functools.cached_property
    def captions(self) -> list[str]:
        """Multi30k's validation sources."""
        return self.text("multi30k/tok/val.lc.norm.tok.en.gz")
