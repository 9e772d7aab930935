"""Reading a request's fields, from JSON, a form or the query string."""

import asyncio
import json
import urllib.parse
from typing import Any

import pydantic
from starlette.datastructures import UploadFile
from starlette.requests import Request

from nmt_jax.errors import UserError
from nmt_jax.server import limits

_MOST_FIELDS = limits.MOST_TEXTS + 20


def stated_size(request: Request, most: int) -> int:
    """Of the body. One that is sent in chunks could be as large as the limit."""
    size = request.headers.get(
        "content-length", most if "transfer-encoding" in request.headers else 0
    )
    limits.check_size(int(size), most, "The bytes in a request can be")
    return int(size)


async def read_fields(request: Request, most: int) -> dict[str, Any]:
    """An upload gives its content as `file`, and its name as `file_name`."""
    body, kind = await _body(request, most), request.headers.get("content-type", "").lower()
    try:
        items: list[Any] = _from_form(request.scope["query_string"])
        if kind.startswith("multipart/"):
            items += await _from_multipart(request, body, most)
        elif "json" in kind or body.lstrip().startswith(b"{"):  # curl calls any body a form.
            return _as_dict(items) | json.loads(body or b"{}")
        else:
            items += _from_form(body)
    except (ValueError, TypeError, LookupError, RecursionError):
        raise UserError("Invalid request: send a JSON object or a form, in UTF-8.") from None
    return _as_dict(items)


async def _body(request: Request, most: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(limits.UPLOAD_SECONDS):
            async for chunk in request.stream():
                limits.check_size(len(body) + len(chunk), most, "The bytes in a request can be")
                body += chunk
    except TimeoutError:
        raise limits.Refusal(408, f"A request must arrive in {limits.UPLOAD_SECONDS} s.") from None
    return bytes(body)


def _from_form(encoded: bytes) -> list[tuple[str, str]]:
    limits.check_size(encoded.count(b"&"), _MOST_FIELDS, "The fields in a form can be")
    return urllib.parse.parse_qsl(encoded.decode(), keep_blank_values=True, errors="strict")


async def _from_multipart(request: Request, body: bytes, most: int) -> list[tuple[str, Any]]:
    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    items, again = list[tuple[str, Any]](), Request(request.scope, receive)
    async with again.form(max_files=1, max_fields=_MOST_FIELDS, max_part_size=most) as form:
        for name, value in form.multi_items():
            if isinstance(value, UploadFile):
                items += [(name, await value.read()), (f"{name}_name", value.filename)]
            else:
                items.append((name, value))
    return items


def _as_dict(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """A form gives a list by repeating `q`, or as `q[]`."""
    fields, texts = dict(items), [value for name, value in items if name in ("q", "q[]")]
    return fields | {"q": texts} if len(texts) > 1 or "q[]" in fields else fields


def checked[T: pydantic.BaseModel](kind: type[T], fields: dict[str, Any]) -> T:
    try:
        asked = kind.model_validate(fields)
        asked.model_dump_json(exclude={"file"})  # Half of a surrogate pair is no text.
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        name = fault["loc"][0]
        problem = (
            f"missing {name} parameter" if fault["type"] == "missing" else f"{name}: {fault['msg']}"
        )
        raise UserError(f"Invalid request: {problem}") from None
    except (ValueError, RecursionError):
        raise UserError("Invalid request: a field is not valid text.") from None
    return asked
