"""Puts a run's data and the files in the folder web together, as one file that needs no other.

It imports nothing of nanoserve, so it can still show why that failed to import.
"""

import base64
import gzip
import json
import os
import traceback
from pathlib import Path
from string import Template
from typing import Any

WEB = Path(__file__).parent / "web"
STYLES = "page.css", "chart.css"
SCRIPTS = (
    "text.js",
    "history.js",
    "chart.js",
    "story.js",
    "pool.js",
    "batches.js",
    "search.js",
    "frame.js",
    "timeline.js",
    "main.js",
)


class NoPage(Exception):
    """Why no page is written, where the engine is not at fault. An earlier page is kept."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status  # for the program to exit with


def check_place(path: Path, input_file: str | None) -> None:
    """Before the run, so that none is wasted."""
    if path.suffix not in (".html", ".htm") or path.is_dir():
        raise NoPage(f"The page is HTML, so --out must name a .html file, and {path} is none.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise NoPage(f"Cannot write in {path.parent}. Give --out a folder that exists.")
    if input_file is not None and path.resolve() == Path(input_file).resolve():
        raise NoPage("--out would overwrite the input. Choose another file.")


def write(path: Path, run: dict[str, Any]) -> None:
    as_json = json.dumps(run, default=vars, separators=(",", ":"))
    # Steps are much alike, so gzip keeps a long run small. And nothing in base64 is markup,
    # whatever the prompts contain.
    packed = base64.encodebytes(gzip.compress(as_json.encode(), mtime=0))
    page = Template(_read("page.html")).substitute(
        style="\n".join(_read(name) for name in STYLES),
        script="\n".join(_read(name) for name in SCRIPTS),
        run=packed.decode(),
    )
    try:
        path.write_text(page, encoding="utf-8", newline="\n")
    except OSError as error:
        raise NoPage(f"Cannot write {path}: {error.strerror}.") from None


def write_traceback(path: Path, title: str, error: BaseException) -> None:
    """A page without steps, which takes the place of an earlier run's."""
    failure = {"summary": in_a_line(error), "traceback": "".join(traceback.format_exception(error))}
    write(path, {"title": title, "steps": [], "failure": failure})


def in_a_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _read(name: str) -> str:
    return (WEB / name).read_text(encoding="utf-8")
