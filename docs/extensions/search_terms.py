"""Makes a search for a term find first the page that teaches it.

Sphinx puts a match in a page's index entries above every other. The entries come from the links
in the glossary, and from the names in code with which course.md describes a page.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from docutils import nodes  # type: ignore[import-untyped]
from sphinx import addnodes
from sphinx.application import Sphinx
from stagekit import course

DOCS = Path(__file__).resolve().parents[1]
GLOSSARY_ROW = re.compile(r"(?m)^\| (?P<words>[^|]+) \|[^|]+\|(?P<links>[^|]+)\|$")
COURSE_ITEM = re.compile(r"(?m)^- \[.*?\]\((?P<page>[^)]+)\.md\): (?P<description>.*)")
PAGE_LINK = re.compile(r"\]\((?P<page>[^)]+)\.md#?(?P<heading>[^)]*)\)")


def terms_in(words: str) -> list[str]:
    """The terms in a cell such as "Top-k, top-p", "Block, or page" or "Log-sum-exp (LSE)"."""
    if choice := re.fullmatch(r"(.+), or (.+), (.+)", words):  # "Ragged, or varlen, batch"
        first, second, noun = choice.groups()
        return [f"{first} {noun}", f"{second} {noun}"]
    return re.split(r", or |, (?!of )| \(", words.removesuffix(")"))


def spellings(term: str) -> set[str]:
    """Sphinx matches an entry letter by letter, and a student may type "warmup" or "KV-cache"."""
    words = re.split(r"[ -]|(?<=[a-z])(?=[A-Z][a-z])", term)
    found = {term, " ".join(words), "-".join(words), "".join(words)}
    found |= {spelling.replace("isation", "ization") for spelling in found}
    return found | {spelling + "s" for spelling in found}


def taught_by(page: str) -> Iterator[tuple[str, str]]:
    """Each term that this page teaches, with the heading under which it does so, or with ""."""
    for row in GLOSSARY_ROW.finditer((DOCS / "glossary.md").read_text(encoding="utf-8")):
        for link in PAGE_LINK.finditer(row["links"]):
            if link["page"] == page:
                for term in terms_in(row["words"]):
                    yield term, link["heading"]
    for item in COURSE_ITEM.finditer(course.FRONT_PAGE.read_text(encoding="utf-8")):
        if item["page"] == page:
            for name in re.findall(r"`([^`]+)`", item["description"]):
                yield name, ""


def add_index_entries(app: Sphinx, doctree: nodes.document) -> None:
    entries = []
    for term, heading in taught_by(app.env.docname):
        for spelling in spellings(term):
            entries.append(("single", spelling, nodes.make_id(heading), "main", None))
    doctree.append(addnodes.index(entries=entries))


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", add_index_entries)
