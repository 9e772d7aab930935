"""Searching the sentences of many requests together, in short turns that each gets a part of."""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any

from nmt_jax import hardware
from nmt_jax.config import DecodeConfig
from nmt_jax.decoding.queries import Candidate, Query
from nmt_jax.decoding.searcher import Searcher
from nmt_jax.text.shortlist import Shortlist

_TURN_SECONDS = 0.25  # About the longest that a sentence waits behind a document.
_FIRST_TURN_TOKENS, _LEAST_TURN_TOKENS, _MOST_TURN_TOKENS = 400, 150, 20_000
# Under load, answers leave together and their clients come back together.
_GATHERING_SECONDS, _MOST_GATHERINGS = 0.003, 5


class Abandoned(Exception):
    """The client has gone."""


@dataclasses.dataclass(eq=False)
class _Call:
    kind: Hashable  # Calls of one kind can share a search.
    searcher: Searcher
    search: Callable[[Sequence[Query]], list[list[Candidate]]]
    queries: Sequence[Query]
    is_abandoned: threading.Event
    taken: int = 0
    found: dict[int, list[Candidate]] = dataclasses.field(default_factory=dict)
    done: Future[None] = dataclasses.field(default_factory=Future)


Turn = list[tuple[_Call, int]]  # Each with the index of a query.


class Batcher:
    """`on_turn` is told how many sentences each turn has."""

    def __init__(self, on_turn: Callable[[int], Any]) -> None:
        self._waiting, self._changed = collections.deque[_Call](), threading.Condition()
        self._turn_tokens = collections.defaultdict[Searcher, float](lambda: _FIRST_TURN_TOKENS)
        self._on_turn, self._running, self._is_gathering = on_turn, 0, False
        for _ in range(hardware.current().batches_at_once):
            threading.Thread(target=self._take_turns, daemon=True).start()

    def search(
        self,
        searcher: Searcher,
        is_abandoned: threading.Event,
        queries: Sequence[Query],
        config: DecodeConfig,
        shortlist: Shortlist | None,
        on_progress: Any = None,
    ) -> list[list[Candidate]]:
        """As the searcher itself would answer."""
        if not queries:
            return []
        is_steered = any(query.phrases for query in queries)
        kind = searcher, shortlist, config.n_best > 1, is_steered
        call = _Call(
            kind,
            searcher,
            lambda own: searcher(own, config, shortlist=shortlist),
            queries,
            is_abandoned,
        )
        with self._changed:
            self._waiting.append(call)
            if not self._is_gathering:
                self._changed.notify()
        call.done.result()
        return [call.found[index] for index in range(len(queries))]

    def _take_turns(self) -> None:
        while True:
            if turn := self._next_turn():
                self._on_turn(len(turn))
                self._run(turn)
                with self._changed:
                    self._running -= 1

    def _next_turn(self) -> Turn:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting and not self._is_gathering)
            self._gather()
            turn = self._deal()
            self._running += bool(turn)
            self._changed.notify()
            return turn

    def _gather(self) -> None:
        """Waits while requests keep coming. One that finds the server idle does not wait."""
        self._is_gathering = True
        for _ in range(_MOST_GATHERINGS if self._running else 0):
            count = len(self._waiting)
            self._changed.wait(_GATHERING_SECONDS)
            if len(self._waiting) == count:
                break
        self._is_gathering = False

    def _deal(self) -> Turn:
        """One sentence from each call in turn. What is left of them goes to the back."""
        for call in [x for x in self._waiting if x.is_abandoned.is_set() or x.done.done()]:
            self._waiting.remove(call)
            self._end(call, Abandoned())
        if not self._waiting:
            return []
        first, turn = self._waiting[0], Turn()
        own = collections.deque(call for call in self._waiting if call.kind == first.kind)
        others = [call for call in self._waiting if call.kind != first.kind]
        room = self._turn_tokens[first.searcher]
        while own and room > 0:
            turn.append((call := own.popleft(), call.taken))
            room -= len(call.queries[call.taken].source)
            call.taken += 1
            own.extend([call] * (call.taken < len(call.queries)))
        self._waiting = collections.deque([*others, *own])
        return turn

    def _run(self, turn: Turn) -> None:
        first, queries = turn[0][0], [call.queries[index] for call, index in turn]
        start = time.perf_counter()
        try:
            found = first.search(queries)
        except Exception as error:
            if len(calls := {call for call, _ in turn}) == 1:
                return self._end(first, error)
            for call in calls:  # Only the one that caused it fails.
                self._run([x for x in turn if x[0] is call])
            return
        if (tokens := sum(len(x.source) for x in queries)) >= self._turn_tokens[first.searcher]:
            fitting = (tokens + tokens * _TURN_SECONDS / (time.perf_counter() - start)) / 2
            self._turn_tokens[first.searcher] = min(
                max(fitting, _LEAST_TURN_TOKENS), _MOST_TURN_TOKENS
            )
        for (call, index), candidates in zip(turn, found, strict=True):
            call.found[index] = candidates
            if len(call.found) == len(call.queries):
                self._end(call)

    def _end(self, call: _Call, error: Exception | None = None) -> None:
        with self._changed:
            if not call.done.done():
                call.done.set_exception(error) if error else call.done.set_result(None)
