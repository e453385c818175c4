"""Writes the replies, as text or as JSON Lines, in the order of their prompts."""

import errno
import json
import os
import re
import secrets
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

from tqdm import tqdm

from nanoserve.cli.prompt_file import Record
from nanoserve.options.outputs import CompletionOutput, RequestOutput
from nanoserve.refusals import refusing

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# What json.dumps leaves alone, though it could reach a terminal, split a line, or not be encoded.
UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class OutputError(Exception):
    """The output could not be written in mid-run, as on a full disk."""


@contextmanager
def open_output(name: str | None) -> Iterator[TextIO]:
    """Earlier results stay where they are until the new ones, which go beside them, are whole."""
    if name is None or name == "-":
        yield sys.stdout
        return
    path = os.path.realpath(name)
    has_results = os.path.isfile(path) and os.path.getsize(path) > 0
    with ExitStack() as files:
        with refusing(OSError, "--output cannot be written."):
            out = files.enter_context(open(name, "a", encoding="utf-8"))
            if has_results:
                beside = f"{path}.{secrets.token_hex(4)}.partial"
                out = files.enter_context(open(beside, "x", encoding="utf-8"))
                shutil.copymode(path, beside)
        yield out
    if has_results:
        os.replace(beside, path)


class Writer:
    """A result that finishes early is held until all those before it have been written."""

    def __init__(self, out: TextIO, records: list[Record], as_json: bool, alone: bool) -> None:
        self.out = out
        self.records = records  # a request's id is its index here
        self.as_json = as_json
        self.ending = "\n" if alone else "\n\n"
        self.finished: dict[int, RequestOutput] = {}
        self.num_written = 0
        self.num_streamed = 0  # characters of the only reply that are out already

    def stream(self, result: RequestOutput) -> None:
        text = result.outputs[0].text
        self._emit(harmless(text[self.num_streamed :]))
        self.num_streamed = len(text)

    def hold(self, result: RequestOutput) -> None:
        self.finished[int(result.request_id)] = result

    def write_what_is_due(self) -> None:
        while self.num_written in self.finished:
            with tqdm.external_write_mode():  # clears the progress bar for the moment
                self._write(self.num_written)

    def write_all_finished(self) -> None:
        """For a run that ends early: keep the results that were waiting for an earlier one."""
        for index in sorted(self.finished):
            self._write(index)

    def _write(self, index: int) -> None:
        text = ""
        result = self.finished[index]
        for sample in result.outputs:
            if self.as_json:
                text += json_line(self.records[index].fields, result, sample) + "\n"
            else:
                text += harmless(sample.text[self.num_streamed :]) + self.ending
        del self.finished[index]
        self._emit(text)
        self.num_written += 1

    def _emit(self, text: str) -> None:
        size_before = None
        with suppress(OSError):
            size_before = os.fstat(self.out.fileno()).st_size
        try:
            self.out.write(text)
            self.out.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            if sys.platform == "win32" and error.errno == errno.EINVAL:  # its name for the same
                raise BrokenPipeError from None
            with suppress(OSError):
                if size_before is not None:
                    os.ftruncate(self.out.fileno(), size_before)  # takes back half a line
            silence(self.out)
            raise OutputError(
                f"{self.out.name} cannot be written ({error.strerror}). It has the whole results "
                f"of the first {self.num_written} prompt(s). Make room, and run the rest."
            ) from None


def silence(out: TextIO) -> None:
    """Send all further output nowhere, or the last flush would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())


def json_line(given: dict[str, Any], result: RequestOutput, sample: CompletionOutput) -> str:
    """The input's keys, and then the sample's. An input key gives way to a field of its name."""
    made = vars(sample).copy()
    if result.prompt_logprobs is not None:
        made["prompt_token_ids"] = result.prompt_token_ids
        made["prompt_logprobs"] = result.prompt_logprobs
    carried = {}
    for key, value in given.items():
        name = key
        while name in made or (name != key and name in given):
            name = f"input_{name}"
        carried[name] = value
    # JSON has no infinity, which a logprob can be. Read back, each becomes null.
    fields = json.loads(json.dumps(carried | made, default=vars), parse_constant=lambda _: None)
    line = json.dumps(fields, ensure_ascii=False)
    return UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def harmless(text: str) -> str:
    """Spell out control characters, so that a model cannot drive the terminal."""
    return CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class Tally:
    """What the closing line says."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.first_token: float | None = None
        self.num_tokens = 0
        self.endings: Counter[str | None] = Counter()
        self.cause = ""  # of the last abort

    def note(self, result: RequestOutput) -> None:
        if self.first_token is None:
            self.first_token = time.perf_counter() - self.start
        if result.finished:
            for sample in result.outputs:
                self.num_tokens += len(sample.token_ids)
                self.endings[sample.finish_reason] += 1
                if sample.finish_reason == "abort":
                    self.cause = str(sample.stop_reason)

    def __str__(self) -> str:
        rate = self.num_tokens / (time.perf_counter() - self.start)
        parts = [f"first token in {self.first_token:.2f} s"]
        parts.append(f"{self.num_tokens} tokens at {rate:.1f} tokens/s")
        if self.endings["length"]:
            parts.append(f"{self.endings['length']} cut off at the length limit")
        if self.endings["abort"]:
            parts.append(f"{self.endings['abort']} aborted ({harmless(self.cause)})")
        return ", ".join(parts)
