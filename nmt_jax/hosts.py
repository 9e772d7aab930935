"""Several processes that train one model. The first is the leader: it alone writes files."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from nmt_jax.errors import UserError


def connect(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Joins the other hosts. With no coordinator, JAX finds them on TPU pods and under Slurm."""
    # The training loop handles SIGTERM itself, in the same way for one host as for many.
    jax.config.update("jax_enable_preemption_service", False)
    explicit = None not in (coordinator, num_processes, process_id)
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method="deactivate" if explicit else None,
            coordinator_bind_address=coordinator if _is_loopback(coordinator) else None,
        )
    except ValueError as error:
        raise UserError(
            f"Could not join the other hosts: {error} Outside TPU pods and Slurm, give "
            "--coordinator, --num_processes and --process_id."
        ) from None


def disconnect() -> None:
    """Waits for the other hosts, which would take a sudden exit for a crash."""
    if jax.distributed.is_initialized():
        jax.distributed.shutdown()


@contextlib.contextmanager
def on_lost_host() -> Iterator[None]:
    """Turns the failure of a collective operation into one line."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        signs = ("gloo", "nccl", "unavailable", "deadline_exceeded", "coordination", "barrier")
        if not (jax.distributed.is_initialized() and any(x in str(error).lower() for x in signs)):
            raise
        raise UserError(
            "Another host has failed or cannot be reached. Start them all again to resume."
        ) from None


def _is_loopback(address: str | None) -> bool:
    return address is not None and address.startswith(("127.", "localhost:", "[::1]"))


def is_leader() -> bool:
    return jax.process_index() == 0


def from_leader(value: Any) -> Any:
    """The leader's value, which must be JSON data, on every host."""
    if jax.process_count() == 1:
        return value
    message = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
    received = multihost_utils.broadcast_one_to_all(np.resize(message, size))
    return json.loads(np.asarray(received, np.uint8).tobytes())


def check_all_agree(value: int, complaint: str) -> None:
    if jax.process_count() > 1 and np.ptp(multihost_utils.process_allgather(np.int32(value))):
        raise UserError(complaint)


def on_leader(work: Callable[[], Any]) -> Any:
    """Does `work` once, while the other hosts wait. They get None, or share its error."""
    if jax.process_count() == 1:
        return work()
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work() if is_leader() else None)
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    # The hosts keep talking while they wait, since one long collective would time out.
    while not from_leader(future.done()):
        threading.Event().wait(0.2)
    thread.join()
    error = future.exception()
    if message := from_leader(error and (str(error) or repr(error))):
        disconnect()
        raise error or UserError(message)
    return future.result()
