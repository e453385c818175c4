"""Makes the links that work in the repository work on the site too.

A link to a source file or a folder gets a page of its own. A link that names a function, in
its text or beside it, lands on that function.
"""

import html
import re
from collections.abc import Iterator
from pathlib import Path

import definitions
import spoilers
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import TextLexer, find_lexer_class_for_filename
from sphinx.application import Sphinx

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<!!)\[(?P<text>[^\[\]]+)\]\((?P<target>[^):#]+)\)")
LEFT_TO_SPHINX = {".md", ".ipynb", ".html", ".svg", ".png"}  # as pages, or as files to download


def page_name(path: Path) -> str:
    return "source/" + path.relative_to(ROOT).as_posix()


def rewrite_links(app: Sphinx, name: str, source: list[str]) -> None:
    folder = (DOCS / name).parent

    def to_source_page(link: re.Match[str]) -> str:
        path = (folder / link["target"]).resolve()
        if path.suffix in LEFT_TO_SPHINX or not path.exists():  # Sphinx warns of a missing one
            return link[0]
        address = app.builder.get_relative_uri(name, page_name(path))
        if definition := definitions.meant_by(link, path):
            address += f"#{definition}"
        return f'<a class="reference internal" href="{address}">{link["text"]}</a>'

    source[0] = LINK.sub(to_source_page, source[0])


def contents(folder: Path) -> list[Path]:
    paths = [path for path in folder.iterdir() if not path.name.startswith((".", "__pycache__"))]
    return sorted({path.resolve() for path in paths if path.suffix not in LEFT_TO_SPHINX})


def linked_sources() -> set[Path]:
    """The files and folders that any page links to, and all that lies in those folders."""
    to_visit = []
    for page in [ROOT / "README.md", *DOCS.rglob("*.md")]:
        for link in LINK.finditer(page.read_text(encoding="utf-8")):
            to_visit.append((page.parent / link["target"]).resolve())
    found = set()
    while to_visit:
        path = to_visit.pop()
        if path.exists() and path.suffix not in LEFT_TO_SPHINX and path not in found:
            found.add(path)
            if path.is_dir():
                to_visit += contents(path)
    return found


def listing(app: Sphinx, folder: Path) -> str:
    items = []
    for path in contents(folder):
        address = app.builder.get_relative_uri(page_name(folder), page_name(path))
        items.append(f'<li><a href="{address}">{html.escape(path.name)}</a></li>')
    return "<ul>" + "".join(items) + "</ul>"


def coloured(file: Path) -> str:
    lexer = find_lexer_class_for_filename(file.name) or TextLexer
    text = file.read_text(encoding="utf-8")
    code = highlight(text, lexer(stripnl=False), HtmlFormatter(nowrap=True))
    plain_lines = text.split("\n")
    lines = []
    for number, line in enumerate(code.removesuffix("\n").split("\n"), start=1):
        plain = plain_lines[number - 1]
        style = f"--indent: {len(plain) - len(plain.lstrip())}ch"
        margin = f'<span class="linenos">{number:3}</span>'
        lines.append(f'<span id="line-{number}" style="{style}">{margin}{line}\n</span>')
    return spoilers.folded(file, lines)


def source_pages(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    for path in sorted(linked_sources()):
        title = html.escape(path.relative_to(ROOT).as_posix())
        body = listing(app, path) if path.is_dir() else coloured(path)
        yield page_name(path), {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


def setup(app: Sphinx) -> None:
    app.connect("source-read", rewrite_links)
    app.connect("html-collect-pages", source_pages)
