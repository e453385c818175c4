"""Prints how many lines of the engine hold code: no blanks, comments or docstrings.

python tests/count_lines.py
"""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def count(path):
    lines = path.read_text(encoding="utf-8").split("\n")
    for node in ast.walk(ast.parse("\n".join(lines))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            for number in range(node.body[0].lineno, node.body[0].end_lineno + 1):
                lines[number - 1] = ""
    return sum(bool(re.match(r"\s*[^\s#]", line)) for line in lines)


if __name__ == "__main__":
    paths = [*ROOT.glob("nanoserve/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    print(f"{sum(map(count, {path.resolve() for path in paths})):,}")
