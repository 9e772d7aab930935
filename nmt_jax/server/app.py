"""The server's paths."""

import asyncio
import contextlib
import importlib.resources
import logging
import re
import threading
import time
import traceback
import urllib.parse
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from nmt_jax.errors import UserError
from nmt_jax.server import bodies, limits, protocol
from nmt_jax.server.answers import Work
from nmt_jax.server.batching import Abandoned, Batcher
from nmt_jax.server.downloads import Downloads
from nmt_jax.server.guards import Guard
from nmt_jax.server.limits import Refusal
from nmt_jax.server.metrics import Metrics
from nmt_jax.server.models import Models
from nmt_jax.text.lines import ending

log = logging.getLogger(__name__)

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_CLIENT_LEFT = 499

Endpoint = Callable[[Request], Awaitable[Response]]


class Service:
    def __init__(self, models: Models, guard: Guard) -> None:
        self._models, self._guard, self._is_ready = models, guard, False
        self._metrics, self._downloads = Metrics(), Downloads()
        self._batcher = Batcher(self._metrics.batches.observe)
        self._threads = ThreadPoolExecutor(limits.MOST_REQUESTS)
        self._accepted: list[int] = []  # The size of each request that is not yet answered.
        self._metrics.accepted.set_function(lambda: len(self._accepted))

    def get_ready(self) -> None:
        for offer in self._models.first_offers:
            offer.translator.fix_shapes(offer.config)
        self._is_ready = True

    def app(self) -> Starlette:
        folder = importlib.resources.files(__package__) / "page"
        files = {
            path: Response((folder / name).read_bytes(), media_type=kind)
            for path, (name, kind) in _PAGE.items()
        }
        files["/languages"] = JSONResponse(self._models.languages())
        files["/openapi.json"] = JSONResponse(protocol.openapi())

        async def fixed(request: Request) -> Response:
            own = files[request.scope["route"].path]
            return Response(own.body, media_type=own.media_type)

        getting = dict.fromkeys(files, fixed) | {
            "/health": self._health,
            "/metrics": self._exposition,
            "/download_file/{token}": self._download,
        }
        posting = {"/translate": self._translate, "/translate_file": self._translate_file}
        routes = [
            Route(path, self._guarded(path, endpoint), methods=[method])
            for method, endpoints in (("GET", getting), ("POST", posting))
            for path, endpoint in endpoints.items()
        ]
        return Starlette(
            routes=routes, exception_handlers={HTTPException: lambda _, x: _refused(x)}
        )

    def _guarded(self, path: str, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            start = time.perf_counter()
            try:
                self._guard.check_host(request.headers)
                if path != "/":  # Other sites may link to the page.
                    self._guard.check_site(request.headers)
                response = await endpoint(request)
            except Exception as error:
                response = _refused(error)
            response.headers.update(_HEADERS)
            self._metrics.requests.labels(path, response.status_code).inc()
            self._metrics.seconds.labels(path).observe(time.perf_counter() - start)
            return response

        return guarded

    def _check_ready(self) -> None:
        if not self._is_ready:
            raise Refusal(503, "The server is compiling its models. Try again in a moment.")

    async def _health(self, _: Request) -> Response:
        self._check_ready()
        return JSONResponse(protocol.Health(status="ok"))

    async def _exposition(self, request: Request) -> Response:
        self._guard.check_key(None, request.headers)
        content, kind = self._metrics.exposition()
        return Response(content, media_type=kind)

    async def _translate(self, request: Request) -> Response:
        with self._accepting(request, limits.MOST_TEXT_BYTES):
            fields = await self._fields(request, limits.MOST_TEXT_BYTES)
            asked = bodies.checked(protocol.TextRequest, fields)
            return JSONResponse(await self._work(request, Work.texts, asked))

    async def _translate_file(self, request: Request) -> Response:
        with self._accepting(request, limits.MOST_FILE_BYTES):
            fields = await self._fields(request, limits.MOST_FILE_BYTES)
            asked, name = bodies.checked(protocol.FileRequest, fields), str(fields.get("file_name"))
            text = await self._work(request, Work.file, asked, name)
        stem = re.split(r"[/\\]", name)[-1].rpartition(".")[0][:100]
        token = self._downloads.add(f"{stem}.{asked.target}{ending(name)}", text)
        url = f"{request.base_url}download_file/{token}"
        return JSONResponse(protocol.FileAnswer(translatedFileUrl=url))

    async def _download(self, request: Request) -> Response:
        file = self._downloads[request.path_params["token"]]
        # As an attachment, a translated page cannot run its scripts as this site.
        name = urllib.parse.quote(file.name, safe="", errors="replace")
        headers = {"Content-Disposition": f"attachment; filename*=utf-8''{name}"}
        return Response(file.content, headers=headers, media_type="application/octet-stream")

    @contextlib.contextmanager
    def _accepting(self, request: Request, most_bytes: int) -> Iterator[None]:
        size = bodies.stated_size(request, most_bytes)
        self._check_ready()
        if (
            len(self._accepted) >= limits.MOST_REQUESTS
            or sum(self._accepted) + size > limits.MOST_QUEUED_BYTES
        ):
            raise Refusal(429, "The server has too many requests. Slow down.")
        self._accepted.append(size)
        try:
            yield
        finally:
            self._accepted.remove(size)

    async def _fields(self, request: Request, most_bytes: int) -> dict[str, Any]:
        fields = await bodies.read_fields(request, most_bytes)
        self._guard.check_key(fields.get("api_key"), request.headers)
        return fields

    async def _work(self, request: Request, method: Any, asked: protocol.Asked, *more: Any) -> Any:
        """Runs a method of `Work` in a thread, which stops soon after the client leaves."""
        work = Work(
            self._models.offer(asked.source, asked.target), self._batcher, threading.Event()
        )

        async def notice_leaving() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            work.is_abandoned.set()

        watcher = asyncio.create_task(notice_leaving())
        try:
            return await asyncio.wrap_future(self._threads.submit(method, work, asked, *more))
        finally:
            watcher.cancel()


def _refused(error: Exception) -> Response:
    match error:
        case Refusal():
            status, message = error.status, str(error)
        case UserError():
            status, message = 400, str(error)
        case HTTPException():
            status, message = error.status_code, error.detail
        case Abandoned() | ClientDisconnect():
            status, message = _CLIENT_LEFT, "The client has gone."
        case _:  # Its message could have a user's text or a path in it.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s:\n%s", type(error).__name__, frames)
            status, message = 500, "The server failed to translate this."
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    message = message[:500].encode(errors="replace").decode()
    return JSONResponse(protocol.Error(error=message), status, headers)
