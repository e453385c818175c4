"""Writes the replies, as text or as JSON Lines, in the order of their prompts."""

import json
import re
from collections import deque
from dataclasses import asdict
from typing import TextIO

from tqdm import tqdm

from nanoserve.cli.prompt_file import Record
from nanoserve.options.outputs import RequestOutput

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# What json.dumps leaves alone, though it could reach a terminal, split a line, or not be encoded.
UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Writer:
    """A result that finishes early is held until all those before it have been written."""

    def __init__(self, out: TextIO, records: dict[str, Record], as_json: bool, alone: bool) -> None:
        self.out = out
        self.records = records  # by request id
        self.as_json = as_json
        self.ending = "\n" if alone else "\n\n"
        self.unwritten = deque(records)
        self.finished: dict[str, RequestOutput] = {}
        self.num_streamed = 0  # characters of the only reply that are out already

    def stream(self, result: RequestOutput) -> None:
        text = result.outputs[0].text
        print(harmless(text[self.num_streamed :]), end="", file=self.out, flush=True)
        self.num_streamed = len(text)

    def hold(self, result: RequestOutput) -> None:
        self.finished[result.request_id] = result

    def write_what_is_due(self) -> None:
        while self.unwritten and self.unwritten[0] in self.finished:
            with tqdm.external_write_mode():  # clears the progress bar for the moment
                self._write(self.finished.pop(self.unwritten.popleft()))

    def write_all_finished(self) -> None:
        """For a run that ends early: keep the results that were waiting for an earlier one."""
        for request_id in self.unwritten:
            if request_id in self.finished:
                self._write(self.finished[request_id])

    def _write(self, result: RequestOutput) -> None:
        for sample in result.outputs:
            if self.as_json:
                line = json_line(self.records[result.request_id] | asdict(sample))
                print(line, file=self.out, flush=True)
            else:
                text = harmless(sample.text[self.num_streamed :])
                print(text, end=self.ending, file=self.out, flush=True)


def json_line(fields: dict) -> str:
    line = json.dumps(fields, ensure_ascii=False)
    return UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def harmless(text: str) -> str:
    """Spell out control characters, so that a model cannot drive the terminal."""
    return CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
