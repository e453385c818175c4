"""Turns an input file, whatever its format, into records: a prompt and what goes with it."""

import difflib
import re
from dataclasses import dataclass, field
from functools import cache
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
HEADER = re.compile(r'(?i)(^|[,;|\t])"?prompt"?[,;|\t]\S|\S[,;|\t]"?prompt"?$')  # of a table
OPTIONS_KEY = "sampling_params"
# A key that is like one of these was probably meant to change the reply.
SUSPECTS = [OPTIONS_KEY, *SamplingParams.__dataclass_fields__, *VLLM_ONLY["SamplingParams"]]
SUSPECTS += ["max_new_tokens", "max_completion_tokens", "do_sample", "temp", "response_format"]
SUSPECTS += ["system", "system_prompt", "system_message", "input", "tools", "functions"]
SUSPECTS += ["max_output_tokens", "chat_template_kwargs"]
PARTS = "instruction", "context", "history"  # and these, unless the prompt's key says it is whole


@dataclass
class Record:
    place: str  # what an error calls it
    fields: dict[str, Any]  # all that was given, which goes to the output again
    prompt: str | list  # a text, or messages
    options: dict[str, Any] = field(default_factory=dict)  # its own sampling params


def read_records(
    name: str, text: str, form: str | None, keys: list[str], copied: list[str]
) -> list[Record]:
    """`keys` hold the prompt, and `copied` are only for the output. Either may be empty."""
    chosen = form or FORMATS.get(Path(name).suffix.lower(), "text")
    if chosen == "jsonl":
        objects = list(json_file.read_objects(name, text))
        records = [_record(place, fields, fields, keys, copied) for place, fields in objects]
    elif chosen == "csv" and (form or keys or not table_file.is_only_sentences(text)):
        keys, rows = table_file.read_rows(name, text, keys or ["prompt"])
        records = [_record(place, row, _cells(place, row), keys, copied) for place, row in rows]
    elif keys:
        raise BadValue(f"--prompt-key needs keys, and {name} is text. Add --input-format.")
    elif not form and not name.lower().endswith(".txt") and _seems_to_have_keys(text):
        raise BadValue(f"{name} seems to have keys. Say --input-format jsonl, csv or text.")
    else:
        if chosen == "csv":
            log.warning("%s seems to have no header, so each line is a prompt.", name)
        records = _from_lines(name, text)
    for key in keys:
        if records and all(key not in record.fields for record in records):
            raise BadValue(f"Nothing in {name} has the key {key!r}. Check --prompt-key.")
    return records


def _seems_to_have_keys(text: str) -> bool:
    """In a pipe from zcat, no name gives the format. Read as text, answers would join prompts."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    are_objects = all(line.startswith('{"') and line.endswith("}") for line in lines)
    return bool(lines) and (are_objects or bool(HEADER.search(lines[0])))


def _from_lines(name: str, text: str) -> list[Record]:
    if BOM in text:
        log.warning("%s has a byte-order mark inside a line. Were two files joined there?", name)
    lines = enumerate(text.split("\n"), start=1)  # splitlines() would also split inside a prompt
    filled = [(number, line) for number, line in lines if line.strip()]
    return [Record(f"{name}, line {number}", {"prompt": line}, line) for number, line in filled]


def _cells(place: str, row: dict[str, str]) -> dict[str, Any]:
    """A table's row, as an object would have it."""
    given: dict[str, Any] = {column: cell for column, cell in row.items() if cell.strip()}
    if OPTIONS_KEY in given:
        given[OPTIONS_KEY] = json_file.parse(f"{place}: {OPTIONS_KEY}", given[OPTIONS_KEY])
    return given


def _record(place: str, fields: dict, given: dict, keys: list[str], copied: list[str]) -> Record:
    given = {key: value for key, value in given.items() if value is not None}
    with naming(place):
        prompt = _take_prompt(given, keys)
        options = check(OPTIONS_KEY, given.pop(OPTIONS_KEY, {}), dict)
        is_whole = not keys or keys[0].lower() in ("prompt", "messages")
        for key, value in given.items():
            is_a_result = key.endswith("logprobs") and isinstance(value, list)  # of an earlier run
            if key in copied or value in ("", [], {}) or is_a_result:
                continue
            if _is_suspect(key) or (key.lower() in PARTS and not is_whole):
                raise BadValue(
                    f"{key!r} would not reach the model. Join a text to the prompt with a "
                    f'--prompt-key for each part. Options go under "{OPTIONS_KEY}", and a system '
                    f'message under "messages". If it is only for the output, add --copy-key {key}.'
                )
    return Record(place, fields, prompt, options)


def _take_prompt(given: dict[str, Any], keys: list[str]) -> str | list:
    if not keys and "prompt" in given and "messages" in given:
        raise BadValue('give either "prompt" or "messages", not both.')
    keys = keys or ["prompt", "messages"]
    parts = {key: given.pop(key) for key in keys if key in given}
    if not parts:
        filled = ", ".join(map(show, list(given)[:20])) or "none"
        raise BadValue(
            f"{' or '.join(map(repr, keys))} is missing or empty. The filled keys are {filled}: "
            f"name the prompt's with --prompt-key. {SHAPES}"
        )
    if "messages" not in parts and all(isinstance(part, str) for part in parts.values()):
        return "\n\n".join(part for part in parts.values() if part)
    messages, *others = parts.values()
    if others or not isinstance(messages, list) or not all(map(_is_a_message, messages)):
        raise BadType(f"the prompt is {show(parts)}. {SHAPES}")
    if messages and messages[-1]["role"] == "assistant":
        raise BadValue(
            "the conversation ends with the assistant's answer, which the model would be shown. "
            'Move that message to a key of its own, such as "answer", which goes to the output.'
        )
    return messages


def _is_a_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


@cache
def _is_suspect(key: str) -> bool:
    return bool(difflib.get_close_matches(key.lower(), SUSPECTS, cutoff=0.9))
