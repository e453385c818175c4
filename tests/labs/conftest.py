"""Scores for the labs of docs/labs.md, and their results as JSON."""

import json
import os
from collections import defaultdict
from pathlib import Path

import pytest

os.environ["TRITON_INTERPRET"] = "1"  # even beside a GPU: the interpreter is what counts the bytes
labs = defaultdict(lambda: {"passed": False, "score": None, "seconds": None, "tests": {}})


@pytest.fixture
def score(benchmark, request):
    """score(work, unit, at_most= or at_least=) times `work`, whose result is the lab's score."""

    def score(work, unit, at_most=None, at_least=None):
        benchmark.group, value = request.path.stem, benchmark.pedantic(work)
        goal = f"at least {at_least:,}" if at_most is None else f"at most {at_most:,}"
        figures = {"score": value, "unit": unit, "goal": goal}
        benchmark.extra_info |= figures
        seconds = benchmark.stats.stats.min if benchmark.stats else None
        labs[request.path.stem] |= figures | {"seconds": seconds}
        reached = value >= at_least if at_most is None else value <= at_most
        if not reached:
            pytest.fail(f"{unit}: {value:,}, and the goal is {goal}", pytrace=False)

    return score


def pytest_runtest_logreport(report):
    path, _, name = report.nodeid.partition("::")
    if Path(path).parent.name == "labs" and (report.when == "call" or not report.passed):
        labs[Path(path).stem]["tests"][name] = report.outcome


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("labs")
    for name, lab in labs.items():
        lab["passed"] = lab["score"] is not None and set(lab["tests"].values()) == {"passed"}
        line = f"{name}: {'passed' if lab['passed'] else 'not yet'}"
        if lab["score"] is not None:
            line += f"; {lab['unit']} {lab['score']:,} (goal: {lab['goal']})"
        terminalreporter.line(line)
    if path := config.getoption("--lab-results"):
        Path(path).write_text(json.dumps(labs, indent=2) + "\n", encoding="utf-8")
