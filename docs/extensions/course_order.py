"""Gives the site its menu, and the order of "Previous" and "Next". Both come from course.md.

The README is the site's first page.
"""

import os
import re
from pathlib import Path

from sphinx.application import Sphinx
from stagekit import course

DOCS = Path(__file__).resolve().parents[1]
README = DOCS.parent / "README.md"


def children(page: Path) -> list[Path]:
    """The pages in the folder that has this page's name, unless the course places them itself."""
    placed = course.in_order()
    linked = course.linked_pages(page.read_text(encoding="utf-8"), page.parent)
    folder = page.with_suffix("")
    return [child for child in linked if child.parent == folder and child not in placed]


def menu(pages: list[Path], caption: str = "") -> str:
    lines = ["", "```{toctree}", ":hidden:"]
    if caption:
        lines.append(f":caption: {caption}")
    lines.append("")
    for page in pages:
        lines.append("/" + page.relative_to(DOCS).as_posix())
    return "\n".join([*lines, "```", ""])


def first_page() -> str:
    """The README, with its links as they would be if it lay in docs/."""

    def from_docs(link: re.Match[str]) -> str:
        path = os.path.relpath(README.parent / link["path"], DOCS)
        return "](" + Path(path).as_posix()

    text = README.read_text(encoding="utf-8")
    text = re.sub(r"\]\((?!https:)(?P<path>[^)#]+)", from_docs, text)
    text += menu([course.FRONT_PAGE])
    for heading, pages in course.parts().items():
        text += menu(pages, caption=heading)
    return text


def add_menus(app: Sphinx, name: str, source: list[str]) -> None:
    """Sphinx hands over a page's text as a list of one item, to be changed in place."""
    if name == "index":
        source[0] = first_page()
    elif pages := children(DOCS / f"{name}.md"):
        source[0] += menu(pages)


def link_to_the_first_page(app: Sphinx, name: str, source: list[str]) -> None:
    """On the site, index.md stands for the README."""
    source[0] = source[0].replace("../README.md", "index.md")


def setup(app: Sphinx) -> None:
    app.connect("source-read", link_to_the_first_page)
    app.connect("source-read", add_menus)
