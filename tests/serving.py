"""A server on a loopback port, in a thread of the tests' own process."""

import contextlib
import threading

import httpx
import uvicorn

from nmt_jax.server import running
from nmt_jax.server.app import Service
from nmt_jax.server.guards import Guard
from nmt_jax.server.models import Models, Served

# Short limits leave few shapes to compile.
OPTIONS = {"beam_size": 3, "max_source_length": 32, "max_length": 31}


def service_for(translator, keys=()):
    """The model also stands in for others, which the page must show in their own scripts."""
    pairs = [["en"], ["de"]], [["de"], ["en"]], [["zh-Hans"], ["ar"]], [["fr"], ["en"]]
    models = Models([Served("model", translator, typed) for typed in pairs], OPTIONS)
    return Service(models, Guard(keys, takes_any_host=bool(keys)))


@contextlib.contextmanager
def client_of(service):
    with running.listening("127.0.0.1", 0) as listener:
        server = uvicorn.Server(running.configured(service))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
