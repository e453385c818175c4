"""Counts the lines that hold code: no blanks, comments or docstrings.

python tests/count_lines.py            prints the counts
python tests/count_lines.py --check    fails if the README or the map gives others
python tests/count_lines.py --write    puts the counts there
"""

import ast
import re
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENGINE = ["kernels", *(f"nanoserve/{name}" for name in ("engine", "scheduler", "worker", "runner"))]


def count(path):
    lines = path.read_text(encoding="utf-8").split("\n")
    for node in ast.walk(ast.parse("\n".join(lines))):
        can_have_one = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if can_have_one and ast.get_docstring(node):
            for number in range(node.body[0].lineno, node.body[0].end_lineno + 1):
                lines[number - 1] = ""
    return sum(bool(re.match(r"\s*[^\s#]", line)) for line in lines)


def count_folders():
    paths = [*ROOT.glob("nanoserve/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    counts = Counter()
    for path in {path.resolve() for path in paths}:
        counts[path.parent.relative_to(ROOT.resolve()).as_posix()] += count(path)
    return counts


def with_counts(text, counts):
    places = {rf"\]\(\.\./{folder}\) \| ": number for folder, number in counts.items()}
    places["The engine is "] = sum(counts[folder] for folder in ENGINE)
    places["the whole package is "] = counts.total()
    places["back end adds "] = counts["kernels/cpu"]
    for before, number in places.items():
        text = re.sub(rf"({before})\d[\d,]*\d", rf"\g<1>{number:,}", text)
    return text


def main(option=None):
    counts = count_folders()
    for folder, number in sorted(counts.items()):
        print(f"{number:6,} {folder}")
    print(with_counts("The engine is 00 lines, and the whole package is 00.", counts))
    for page in ROOT / "README.md", ROOT / "docs/00-map.md":
        text = page.read_text(encoding="utf-8")
        if option == "--write":
            page.write_text(with_counts(text, counts), encoding="utf-8")
        elif option == "--check" and with_counts(text, counts) != text:
            sys.exit(f"{page.name} has old counts. Run this again with --write.")


if __name__ == "__main__":
    main(*sys.argv[1:])
