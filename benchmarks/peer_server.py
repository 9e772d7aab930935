"""CTranslate2 behind the framework that `nmt-jax serve` uses, with one call for each request."""

import logging
import os
import sys

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.engines import ctranslate2
from nmt_jax.server.running import listening


def main(model: str, beam: str) -> None:
    job = {"model": model, "type": "float32", "beam": int(beam), "steps": 0, "prompt": ""}
    engine = ctranslate2(job | {"threads": {"inter_threads": os.cpu_count(), "intra_threads": 1}})

    async def translate(request: Request) -> JSONResponse:
        (text,), _ = await run_in_threadpool(engine, [(await request.json())["q"]], 1)
        return JSONResponse({"translatedText": text})

    app = Starlette(routes=[Route("/translate", translate, methods=["POST"])])
    with listening("127.0.0.1", 0) as listener:
        print(f"Ready at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level=logging.ERROR)).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
