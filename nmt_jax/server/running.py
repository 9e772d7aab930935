"""Listening, compiling meanwhile, and ending on a signal once what was accepted is answered."""

import asyncio
import contextlib
import gc
import logging
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import uvicorn

from nmt_jax.errors import UserError
from nmt_jax.server.app import Service

log = logging.getLogger(__name__)


@contextlib.contextmanager
def listening(host: str, port: int) -> Iterator[socket.socket]:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        yield listener


def configured(service: Service) -> uvicorn.Config:
    # Both would log what clients send.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    return uvicorn.Config(
        service.app(), access_log=False, log_level="error", ws="none", server_header=False
    )


def serve(service: Service, listener: socket.socket) -> None:
    server, ready = uvicorn.Server(configured(service)), Future[None]()
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def get_ready() -> None:
        try:
            service.get_ready()
        except Exception as error:
            ready.set_exception(error)
            server.should_exit = True
        else:
            gc.freeze()  # The collector would otherwise pause requests to look through JAX.
            log.info("Ready at %s", url)

    log.info("Compiling. Until that is done, %s answers 503.", url)
    threading.Thread(target=get_ready, daemon=True).start()
    # Once it has stopped, uvicorn raises the signal again.
    with contextlib.suppress(SystemExit, KeyboardInterrupt, asyncio.CancelledError):
        server.run([listener])
    if ready.done():
        ready.result()
