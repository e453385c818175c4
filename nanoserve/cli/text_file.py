"""Reads a file as text, however it was saved: any BOM, line ending or locale."""

import json
import os
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import BinaryIO

from nanoserve.refusals import BadValue, refusing

BOM = "\ufeff"
STDIN = 0  # as a file descriptor
MAX_PIPED_BYTES = 2**28  # a pipe or a device may have no end
PACKED = ".gz", ".bz2", ".xz", ".zst"  # a short one may have no NUL to show that it is no text


def read_text(name: str, encoding: str = "utf-8") -> str:
    """A file, or standard input for "-", with every line ending as a newline."""
    is_a_file = os.path.isfile(STDIN if name == "-" else name)
    with refusing(OSError, f"{name} cannot be read."), _open(name) as file:
        data = file.read(-1 if is_a_file else MAX_PIPED_BYTES + 1)
    if not is_a_file and len(data) > MAX_PIPED_BYTES:
        raise BadValue(f"{name} has not ended after {MAX_PIPED_BYTES >> 20} MiB. Save it first.")
    return decode(name, data, encoding)


def _open(name: str) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb")


def decode(name: str, data: bytes, encoding: str) -> str:
    if json.detect_encoding(data) in ("utf-8-sig", "utf-16", "utf-32"):  # it has a byte-order mark
        encoding = json.detect_encoding(data)
    with refusing((LookupError, UnicodeError), "--input-encoding needs a name such as cp1252."):
        text = data.decode(encoding, errors="replace")
    if "\0" in text or name.lower().endswith(PACKED):
        raise BadValue(
            f"{name} is packed or has a NUL, so it is not text. Unpack gzip or zip, and export "
            "Parquet or a spreadsheet as JSON Lines or CSV. For UTF-16, add --input-encoding."
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unix_lines(error.object[: error.start].decode(encoding)).count("\n") + 1
        raise BadValue(
            f"{name}, line {line}: this is not {encoding.upper().removesuffix('-SIG')} text. Save "
            "the file as UTF-8, or for --input name its encoding, as in --input-encoding cp1252."
        ) from None
    # Files that were joined with `cat` each bring their own mark.
    return re.sub(f"(?m)^{BOM}+", "", _unix_lines(text))


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
