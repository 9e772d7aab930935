"""The fields of requests and answers. They also make the OpenAPI description."""

import json
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from nmt_jax import __version__

Code = Annotated[str, Field(max_length=40)]
Span = tuple[int, int]


def _from_form(value: Any) -> Any:
    return json.loads(value or "{}") if isinstance(value, str) else value or {}


class Asked(BaseModel):
    source: Code = Field(description="A language's code, or `auto` if only one fits the target.")
    target: Code
    api_key: str | None = Field(None, description="Or the header `Authorization: Bearer KEY`.")
    glossary: Annotated[dict[str, str], BeforeValidator(_from_form)] = Field(
        {}, description="Terms, and the translations that they must get. In a form, as JSON."
    )


class TextRequest(Asked):
    q: str | list[str]
    format: Literal["text", "html"] | None = "text"
    alternatives: int | None = Field(0, ge=0, description="At most the beam's size, less one.")
    alignment: bool = Field(False, description="Only for the format `text`.")
    confidence: bool = False
    warnings: bool = False


class FileRequest(Asked):
    file: bytes = Field(description="Its name's ending says what kind of document it is.")


class Flag(TypedDict):
    kind: str
    message: str
    target: NotRequired[Span]  # The characters of the translation that it is about.


class Detected(TypedDict):
    confidence: float
    language: str


class TextAnswer(TypedDict):
    """If `q` is a list, each field is a list with an item for each text."""

    translatedText: str | list[str]
    detectedLanguage: NotRequired[Detected | list[Detected]]
    alternatives: NotRequired[list[str] | list[list[str]]]
    alignment: NotRequired[list[tuple[Span, Span]] | list[list[tuple[Span, Span]]]]
    confidence: NotRequired[float | list[float]]
    warnings: NotRequired[list[Flag] | list[list[Flag]]]


class FileAnswer(TypedDict):
    translatedFileUrl: str


class Language(TypedDict):
    code: str
    name: str
    targets: list[str]


class Health(TypedDict):
    status: Literal["ok"]


class Error(TypedDict):
    error: str


_FORM, _MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_REFUSALS = {
    400: "The request is wrong.",
    403: "The key is wrong, or the request is from another site.",
    413: "The request is past a limit.",
    429: "The queue is full.",
    503: "The models are not yet compiled.",
}
_OPERATIONS: dict[str, tuple[str, Any, list[str], Any]] = {
    "/translate": (
        "Translate texts",
        TextRequest,
        ["application/json", _FORM, _MULTIPART],
        TextAnswer,
    ),
    "/translate_file": ("Translate a document", FileRequest, [_MULTIPART], FileAnswer),
    "/languages": ("List the languages", None, [], list[Language]),
    "/health": ("Ask whether the server is ready", None, [], Health),
}


def openapi() -> dict[str, Any]:
    schemas: dict[str, Any] = {}

    def content(kind: Any, *media: str) -> dict[str, Any]:
        schema = TypeAdapter(kind).json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}))
        return {"content": {name: {"schema": schema} for name in media or ["application/json"]}}

    paths = {}
    for path, (summary, asked, media, answer) in _OPERATIONS.items():
        refusals = _REFUSALS if asked else {503: _REFUSALS[503]} if answer is Health else {}
        responses = {str(k): {"description": x} | content(Error) for k, x in refusals.items()}
        responses["200"] = {"description": "The answer."} | content(answer)
        body = {"requestBody": {"required": True} | content(asked, *media)} if asked else {}
        paths[path] = {
            "post" if asked else "get": {"summary": summary, "responses": responses} | body
        }
    info = {"title": "nmt-jax", "version": __version__}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}
