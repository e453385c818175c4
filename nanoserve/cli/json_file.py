"""Reads JSON objects: one on each line, or spread over several, or in arrays."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nanoserve.options.checks import check
from nanoserve.refusals import refusing

BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
NOT_JSON = ValueError, RecursionError
DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))


def read_objects(name: str, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, with its place in the file."""
    line = 1
    start = 0
    end = 0
    while True:
        previous_start = start
        start = BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
        if start == len(text):
            return
        line += text.count("\n", previous_start, start)
        place = f"{name}, line {line}"
        with refusing(NOT_JSON, f'{place}: not JSON. Put one {{"prompt": "..."}} on a line.'):
            value, end = DECODER.raw_decode(text, start)
            json.dumps(value)  # it has to go out again, and may be nested too deeply for that
        if isinstance(value, list):
            for number, item in enumerate(value, start=1):
                item_place = f"{place}, item {number}"
                yield item_place, check(item_place, item, dict)
        else:
            yield place, check(place, value, dict)


def parse(name: str, text: str) -> Any:
    with refusing(NOT_JSON, f"{name} is not JSON."):
        return DECODER.decode(text)
