"""Taking any amount of input a window at a time, which bounds memory."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

MOST_LINES = 8192  # They are sorted by length together.
MOST_CHARACTERS = 1 << 21
# A fast writer's next line comes within a moment. A steady trickle must not hold up its first.
_MOMENT_SECONDS, _LONGEST_WAIT_SECONDS = 0.005, 0.25
_PAUSE, _END = object(), object()


def windows[T](
    items: Iterable[T], size: Callable[[T], int], room: int, live: bool = False
) -> Iterator[list[T]]:
    """Each ends once its items' sizes fill `room`. If `live`, no item waits for later ones."""
    window, used = list[T](), 0
    for item in _with_pauses(items) if live else items:
        if item is not _PAUSE:
            window.append(item)
            used += size(item)
        if window and (item is _PAUSE or len(window) == MOST_LINES or used >= room):
            yield window
            window, used = [], 0
    if window:
        yield window


def _with_pauses(items: Iterable[Any]) -> Iterator[Any]:
    """The items as they arrive, with a mark wherever it is not worth waiting for the next."""
    arrived: queue.Queue[Any] = queue.Queue(MOST_LINES)

    def read() -> None:
        try:
            for item in items:
                arrived.put(item)
            arrived.put(_END)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        item = arrived.get()
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        with contextlib.suppress(queue.Empty):
            while item is not _END and not isinstance(item, Exception):
                yield item
                is_late = time.monotonic() > deadline  # Then only what has arrived is taken.
                item = arrived.get(timeout=0 if is_late else _MOMENT_SECONDS)
        yield _PAUSE
        if isinstance(item, Exception):
            raise item
        if item is _END:
            return
