"""Reads a file as text, however it was saved: any BOM, line ending or locale."""

import codecs
import os
import re
import stat
import sys
from contextlib import nullcontext, suppress
from typing import BinaryIO

from nanoserve.refusals import BadValue

BOM = "\ufeff"
MAX_PIPED_BYTES = 2**28  # a pipe or a device may have no end
# UTF-32's marks begin with UTF-16's, so they are tried first.
MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_LE, codecs.BOM_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


def read_text(name: str, encoding: str = "utf-8") -> str:
    """A file, or standard input for "-", with every line ending as a newline."""
    with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
        data = _read_to_the_end(name, file)
    return decode(name, data, encoding)


def _read_to_the_end(name: str, file: BinaryIO) -> bytes:
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return file.read()
    data = file.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise BadValue(
            f"{name} has not ended after {MAX_PIPED_BYTES // 2**20} MiB. Save it to a file first."
        )
    return data


def decode(name: str, data: bytes, encoding: str) -> str:
    """A byte-order mark, if there is one, overrides `encoding`."""
    for marked, marks in MARKS.items():
        if data.startswith(marks):
            encoding = marked
            break
    try:
        text = data.decode(encoding)
        bad = text.find("\0")  # a NUL means UTF-16 without a BOM, or no text at all
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(encoding, errors="replace")
        bad = len(text)
    if bad >= 0:
        line = _unix_lines(text[:bad]).count("\n") + 1
        raise BadValue(
            f"{name}, line {line}: this is not {encoding.upper().removesuffix('-SIG')} text. Save "
            "the file as UTF-8, or for --input name its encoding, as in --input-encoding cp1252."
        )
    # Files that were joined with `cat` each bring their own mark.
    return re.sub(f"(?m)^{BOM}+", "", _unix_lines(text))


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
