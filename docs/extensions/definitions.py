"""Finds what a Python file defines, and which of those a link to the file speaks of."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

NAME = re.compile(r"`([\w.]+)(?:\([^`]*\))?`")  # such as `gather`, or `Engine.step()`
# A full stop, an empty line, a list's next item or a table's next row, or a link to another file.
END_OF_CLAUSE = re.compile(r"[.?!]\**\s|\n\s*[-|\n]|\[[^\[\]]+\]\([^)]+\.py\)")


def lines_by_name(file: Path) -> dict[str, int]:
    """The line of each function, class, method, field and constant, counted from 1."""
    if file.suffix != ".py":
        return {}
    try:
        tree = ast.parse(file.read_text(encoding="utf-8"))
    except SyntaxError:  # a student's file may be half written
        return {}
    lines: dict[str, int] = {}
    for name, line in _defined_in(tree.body, prefix=""):
        lines.setdefault(name, line)
    return lines


def _defined_in(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, int]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield prefix + node.name, node.lineno
            yield from _defined_in(node.body, prefix=f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + node.name, node.lineno
            for argument in node.args.args:
                if argument.arg.isupper():  # a kernel's constant
                    yield f"{prefix}{node.name}.{argument.arg}", argument.lineno
            for part in ast.walk(node) if node.name == "__init__" else []:
                if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
                    yield prefix + part.attr, part.lineno
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for part in ast.walk(node):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    yield prefix + part.id, part.lineno


def names_at(link: re.Match[str]) -> list[str]:
    """The names in the link's text. If it has none, those in its clause, as in "`a` in [b.py]"."""
    page = link.string
    before = END_OF_CLAUSE.split(page[: link.start()])[-1]
    after = END_OF_CLAUSE.split(page[link.end() :])[0]
    return NAME.findall(link["text"]) or NAME.findall(before) + NAME.findall(after)


def meant_by(link: re.Match[str], file: Path) -> str | None:
    """The full name of the first thing that is named at the link and that the file defines."""
    defined = lines_by_name(file)
    for name in names_at(link):
        name = name.removeprefix(f"{file.stem}.")
        if name in defined:
            return name
        for full_name in defined:
            if full_name.endswith(f".{name}"):  # a method or a field, without its class
                return full_name
    return None
