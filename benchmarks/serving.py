"""The server on loopback: its speed under load, its latency, and ten minutes of overload."""

import asyncio
import collections
import contextlib
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil

from benchmarks.bench import KEEP_FREED_MEMORY, NMT_JAX, Bench, Process, repeated
from benchmarks.comparison import Comparison

_CLIENTS, _BEAM, _SINGLES = 32, 4, 200
_OVERLOAD_CLIENTS, _OVERLOAD_SECONDS = 160, 600
_LANGUAGES = {"source": "en", "target": "de"}


class _Client:
    """A bare HTTP client, since it shares its cores with the server."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._writer: asyncio.StreamWriter | None = None

    async def send(self, q: Any, **fields: Any) -> None:
        if not self._writer:
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        body = json.dumps(_LANGUAGES | {"q": q} | fields).encode()
        head = b"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        self._writer.write(head % len(body) + body)

    async def ask(self, q: Any, **fields: Any) -> tuple[int, Any]:
        await self.send(q, **fields)
        head = await self._reader.readuntil(b"\r\n\r\n")
        body = await self._reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        return int(head.split()[1]), json.loads(body).get("translatedText")

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


@contextlib.contextmanager
def _server(*command: Any) -> Iterator[tuple[Process, int]]:
    with Process(*command, env=KEEP_FREED_MEMORY) as process:
        process.seconds_until("Ready at")
        yield process, int(process.log[-1].rpartition(":")[2])


def _ours(bench: Bench) -> Any:
    model = f"--model={bench.multi30k_model}", "--source_language=en", "--target_language=de"
    return _server(*NMT_JAX, "serve", *model, f"--beam_size={_BEAM}", "--port=0")


async def _load(port: int, lines: list[str], clients: int) -> tuple[float, list[float]]:
    """Sentences a second, and each one's milliseconds."""
    remaining, latencies, start = iter(lines), [], time.perf_counter()

    async def work(client: _Client) -> None:
        for line in remaining:
            sent = time.perf_counter()
            if (status := (await client.ask(line))[0]) != 200:
                raise RuntimeError(f"The server answered {status}.")
            latencies.append(1000 * (time.perf_counter() - sent))
        client.close()

    await asyncio.gather(*(work(_Client(port)) for _ in range(clients)))
    return len(lines) / (time.perf_counter() - start), latencies


def _in_python(bench: Bench, lines: list[str]) -> tuple[float, float, list[str]]:
    """Sentences a second on a file, the median milliseconds of one alone, and the translations."""
    from nmt_jax import Translator, runtime

    runtime.keep_freed_memory()
    translator, seconds = Translator.load(bench.multi30k_model), []
    for batch in 2 * [*([line] for line in lines[:_SINGLES]), lines]:
        start = time.perf_counter()
        translations = translator.translate(batch, beam_size=_BEAM)
        seconds.append(time.perf_counter() - start)
    return (
        len(lines) / seconds[-1],
        1000 * statistics.median(seconds[-_SINGLES - 1 : -1]),
        translations,
    )


def _speed(bench: Bench) -> None:
    lines, peers = bench.captions, {}
    peers["a file"], alone, _ = _in_python(bench, lines)
    if bench.has_peer("ctranslate2"):
        theirs = Comparison(bench, "", bench.multi30k_model, lines).exported("ctranslate2")
        with _server(sys.executable, "-m", "benchmarks.peer_server", theirs, _BEAM) as (_, port):
            peers["ctranslate2 float32"], _ = asyncio.run(_load(port, lines, _CLIENTS))
    with _ours(bench) as (process, port):
        bench.report("start, to ready", process.seconds, "s")
        for clients, own in ((1, lines[:_SINGLES]), (_CLIENTS, lines * 2)):
            rate, latencies = asyncio.run(_load(port, own, clients))
            median, worst = np.percentile(latencies, [50, 99])
            against = {"Translator": alone} if clients == 1 else {}
            bench.report(f"{clients} client(s), median", median, "ms", **against)
            bench.report(f"{clients} client(s), 99th percentile", worst, "ms")
        bench.report(f"{_CLIENTS} clients", rate, "sentences/s", **peers)


async def _mixed(port: int, right: dict[str, str], seed: int, counts: Any) -> None:
    draw, lines, client = random.Random(seed), list(right), _Client(port)
    end = time.monotonic() + _OVERLOAD_SECONDS
    bad: list[dict[str, Any]] = [
        {"q": 7},
        {"q": "a" * 30_000},
        {"q": "a", "target": "xx"},
        {"q": "\ud800"},
    ]
    while time.monotonic() < end:
        kind, own = draw.random(), draw.sample(lines, draw.choice([1, 1, 1, 5, 40]))
        if kind < 0.1:
            await client.send("\n".join(repeated(own, 2000)))
            await asyncio.sleep(draw.random())
            client.close()
            status: Any = "abandoned"
        elif kind < 0.2:
            status, _ = await client.ask(**draw.choice(bad))
        elif kind < 0.3:
            status, _ = await client.ask(
                own[:5], alignment=True, alternatives=2, glossary={"man": "Kerl"}
            )
        else:
            status, texts = await client.ask(own)
            counts["wrong"] += status == 200 and texts != [right[line] for line in own]
        counts[status] += 1
        await asyncio.sleep(0.5 * (status == 429))
    client.close()


async def _overload(bench: Bench, process: Process, port: int, right: dict[str, str]) -> None:
    counts = collections.Counter[Any]({500: 0})
    clients = asyncio.gather(*(_mixed(port, right, n, counts) for n in range(_OVERLOAD_CLIENTS)))
    for tenth in range(1, 11):
        await asyncio.sleep(_OVERLOAD_SECONDS / 10)
        bench.report(
            f"overload, memory at {tenth}/10",
            psutil.Process(process.pid).memory_info().rss / 1e6,
            "MB",
        )
    await clients
    print(f"  overload, outcomes: {dict(counts)}")


def run(bench: Bench) -> None:
    if bench.wants("speed"):
        _speed(bench)
    if bench.wants("overload"):
        right = dict(zip(bench.captions, _in_python(bench, bench.captions)[2], strict=True))
        with _ours(bench) as (process, port):
            asyncio.run(_overload(bench, process, port, right))
