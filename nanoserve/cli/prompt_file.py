"""Reads the command's input files, however they were saved: any BOM, line ending or locale."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any

from nanoserve.options.checks import check, check_names, naming

Record = dict[str, Any]  # "prompt" or "messages", and perhaps "id"
# UTF-32's marks begin with UTF-16's, so they are tried first.
MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_LE, codecs.BOM_BE),
}


def read_text(name: str) -> str:
    """A file, or standard input for "-", with every line ending as a newline."""
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    encoding = next((e for e, marks in MARKS.items() if data.startswith(marks)), "utf-8-sig")
    text = re.sub("\r\n?", "\n", data.decode(encoding, errors="replace"))
    try:
        bad = data.decode(encoding).find("\0")  # a NUL means UTF-16 without a BOM, or no text
    except UnicodeError:
        bad = text.find("\ufffd")
    if bad >= 0:
        line = text.count("\n", 0, bad) + 1
        raise ValueError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    return text


def read_prompts(name: str, form: str | None) -> dict[str, Record]:
    """Each record, under its place in the file. Only the name or `form` makes a file JSON Lines."""
    as_json = form == "jsonl" if form else name.lower().endswith((".jsonl", ".ndjson", ".json"))
    records = {}
    # Not splitlines(), which also splits at characters that a prompt may contain.
    for number, line in enumerate(read_text(name).split("\n"), start=1):
        if line.strip():
            place = f"{name}, line {number}"
            with naming(place):
                records[place] = _parse(line) if as_json else {"prompt": line}
    return records


def _parse(line: str) -> dict[str, Any]:
    try:
        record = check("the line", json.loads(line.lstrip("\ufeff")), dict)
        json.dumps(record, allow_nan=False)  # it has to go out again, in the output
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise ValueError(f'not JSON ({reason}). Put one {{"prompt": "..."}} on a line.') from None
    check_names("A line", record, ("prompt", "messages", "id"))
    if ("prompt" in record) == ("messages" in record):
        raise ValueError('give either "prompt" or "messages".')
    check("prompt", record.get("prompt", ""), str)
    return record
