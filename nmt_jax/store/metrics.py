"""`metrics.jsonl`: one JSON object for each recorded step."""

import contextlib
import json
from typing import Any

from etils import epath


def as_line(record: dict[str, Any]) -> bytes:
    return (json.dumps(record) + "\n").encode()


def read_metrics(path: epath.Path) -> list[dict[str, Any]]:
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # A killed run can leave half a line.
            records.append(json.loads(line))
    return records
