"""Turns an input file, whatever its format, into records: a prompt and what goes with it."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from reprlib import repr as show
from typing import Any

from nanoserve.cli import json_file, table_file
from nanoserve.cli.text_file import BOM
from nanoserve.loading.messages import SHAPE
from nanoserve.options.checks import check
from nanoserve.options.engine_config import log
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.options.vllm_only import VLLM_ONLY
from nanoserve.refusals import BadType, BadValue, naming

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
SHAPES = f'A line is {{"prompt": "Hi"}} or {{"messages": {SHAPE}}}.'
OPTIONS_KEY = "sampling_params"
OPTION_LIKE = [
    OPTIONS_KEY,
    *SamplingParams.__dataclass_fields__,
    *VLLM_ONLY["SamplingParams"],
    *("max_new_tokens", "max_completion_tokens", "do_sample", "temp"),
    *("response_format", "system", "tools"),
]


@dataclass
class Record:
    place: str  # what an error calls it
    fields: dict[str, Any]  # all that was given, which goes to the output again
    prompt: str | list  # a text, or messages
    options: dict[str, Any] = field(default_factory=dict)  # its own sampling params


def read_records(name: str, text: str, form: str | None, prompt_key: str | None) -> list[Record]:
    """Only the file's name or `form` makes it anything but a prompt on each line."""
    chosen = form or FORMATS.get(Path(name).suffix.lower(), "text")
    if chosen == "jsonl":
        objects = json_file.read_objects(name, text)
        return _with_warnings([_from_object(*item, prompt_key) for item in objects])
    if chosen == "csv":
        key = prompt_key or "prompt"
        header = table_file.find_header(text, key)
        if header is not None:
            rows = table_file.read_rows(name, text, header)
            return _with_warnings([_from_row(*row, key) for row in rows])
        problem = f"{name} has no column {key!r}, only {_listed(table_file.likely_columns(text))}"
        if form or prompt_key:
            raise BadValue(f"{problem}. Name one of them with --prompt-key.")
        log.warning(
            "%s, so each line is a prompt. Name a column with --prompt-key, or confirm this with "
            "--input-format text.",
            problem,
        )
    elif prompt_key is not None:
        raise BadValue(f"--prompt-key needs keys, and {name} is text. Add --input-format.")
    return _from_lines(name, text)


def _from_lines(name: str, text: str) -> list[Record]:
    records = []
    # Not splitlines(), which also splits at characters that a prompt may contain.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            if BOM in line:
                log.warning(
                    "%s, line %d has a byte-order mark inside it. If files were joined, "
                    "the first lacks its last newline.",
                    name,
                    number,
                )
            records.append(Record(f"{name}, line {number}", {"prompt": line}, prompt=line))
    return records


def _from_object(place: str, fields: dict[str, Any], prompt_key: str | None) -> Record:
    """A key whose value is null counts as absent."""
    with naming(place):
        keys = [prompt_key] if prompt_key else ["prompt", "messages"]
        given = [key for key in keys if fields.get(key) is not None]
        if len(given) > 1:
            raise BadValue('give either "prompt" or "messages", not both.')
        if not given:
            raise BadValue(
                f"{' or '.join(map(repr, keys))} is missing or null. The keys here are "
                f"{_listed(fields)}: name the prompt's with --prompt-key. {SHAPES}"
            )
        (key,) = given
        prompt = fields[key]
        is_text = isinstance(prompt, str) and key != "messages"
        is_chat = isinstance(prompt, list) and all(
            isinstance(m, dict) and "role" in m for m in prompt
        )
        if not is_text and not is_chat:
            raise BadType(f"{key} is {show(prompt)}. {SHAPES}")
        options = fields.get(OPTIONS_KEY)
        return Record(
            place, fields, prompt, {} if options is None else check(OPTIONS_KEY, options, dict)
        )


def _from_row(place: str, row: dict[str, str], prompt_key: str) -> Record:
    with naming(place):
        column = prompt_key
        if column not in row:
            column = next(name for name in row if table_file.is_same_name(name, prompt_key))
        if not row[column].strip():
            raise BadValue(f"the cell under {column!r} is empty. Fill it, or delete the row.")
        options = {}
        if row.get(OPTIONS_KEY, "").strip():
            with naming(OPTIONS_KEY):
                options = json_file.parse(row[OPTIONS_KEY])
        return Record(place, row, row[column], check(OPTIONS_KEY, options, dict))


def _with_warnings(records: list[Record]) -> list[Record]:
    """Warn once of each key that its author may have meant as an option."""
    seen = {OPTIONS_KEY}
    for record in records:
        for key in sorted(record.fields.keys() - seen):
            seen.add(key)
            if difflib.get_close_matches(key.lower(), OPTION_LIKE, cutoff=0.9):
                log.warning(
                    '%s: %r is only copied to the output. Options go under "sampling_params".',
                    record.place,
                    key,
                )
    return records


def _listed(names: Iterable[str]) -> str:
    return ", ".join(show(name) for name in list(names)[:20]) or "none"
