"""Folds the stages' solutions away in the site's pages of source."""

from collections import defaultdict
from itertools import groupby
from pathlib import Path

import definitions
from stagekit import ROOT, copying, progress, source
from stagekit.catalogue import stages_in


def warnings_by_line(file: Path) -> dict[int, str]:
    """What each line would give away, if anything. Lines are counted from 0."""
    if progress.is_a_copy():  # whose code is the student's own
        return {}
    text = file.read_text(encoding="utf-8")
    name = file.relative_to(ROOT).as_posix()
    if copying.is_left_out(file):
        every_line = range(len(text.split("\n")))
        return dict.fromkeys(every_line, "Spoiler: this file quotes solutions")
    warnings: dict[int, str] = {}
    for stage in stages_in(name):
        for lines in source.solution_lines(text, name, stage):
            warnings |= dict.fromkeys(lines, f"Spoiler for stage {stage.number}: its solution")
    return warnings


def anchors_by_line(file: Path) -> defaultdict[int, str]:
    """What a link to each line's function or field lands on, in HTML. Lines are counted from 0."""
    anchors: defaultdict[int, str] = defaultdict(str)
    for name, number in definitions.lines_by_name(file).items():
        anchors[number - 1] += f'<a id="{name}" data-line="{number}"></a>'
    return anchors


def code_block(lines: list[str]) -> str:
    return f'<div class="highlight"><pre>{"".join(lines)}</pre></div>'


def folded(file: Path, lines: list[str]) -> str:
    """The file's lines, which are in HTML, with each run of a solution under its warning."""
    warnings = warnings_by_line(file)
    anchors = anchors_by_line(file)
    parts = []
    for warning, run in groupby(range(len(lines)), key=warnings.get):
        indices = list(run)
        if warning is None:
            parts.append(code_block([anchors[index] + lines[index] for index in indices]))
        else:
            # A browser unfolds whatever a link leads into, so the anchors stay outside.
            summary = warning + "".join(anchors[index] for index in indices)
            code = code_block([lines[index] for index in indices])
            parts.append(f"<details><summary>{summary}</summary>{code}</details>")
    return f'<div class="source">{"".join(parts)}</div>'
