"""The GPU command's last words, in Markdown, to paste into a bug report or a page of benchmarks."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

import nanoserve
from tests import tiny
from tests.gpu.goals import SPEEDS
from tests.gpu.run import as_on_a_clock

MOST_FAILURES = 10


def write(run):
    parts = ["### nanoserve's GPU check", describe_device(), describe_software()]
    if run.config.getoption("--toy"):
        parts.append("This was a run at toy size, so its speeds mean nothing.")
    parts.append(f"**{run.verdict}**")
    parts += [f"{file} failed to import, so none of its tests ran." for file in run.uncollected]
    results = run.results.by_test
    parts += [groups(run.tallies), speeds(results), failures(results)]
    return "\n" + "\n\n".join(part for part in parts if part)


def output_of(*command):
    """Its first line, if the program is there and answers."""
    try:
        done = subprocess.run(command, cwd=tiny.ROOT, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"
    return done.stdout.partition("\n")[0] if done.returncode == 0 else "unknown"


def describe_device():
    if not torch.cuda.is_available():
        return "No GPU: a CPU stood in."
    gpu = torch.cuda.get_device_properties(0)
    driver = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return (
        f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB, sm_{gpu.major}{gpu.minor}, "
        f"with driver {driver} and CUDA {torch.version.cuda}."
    )


def version_of(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_software():
    commit = output_of("git", "--git-dir=.git", "describe", "--always", "--dirty")
    return (
        f"nanoserve {nanoserve.__version__} (commit {commit}), Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {version_of('triton')}, "
        f"transformers {version_of('transformers')}."
    )


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def groups(tallies):
    rows = [
        [group.name, str(tally), as_on_a_clock(tally.ended)] for group, tally in tallies.items()
    ]
    return table(["Group", "Tests", "Ended at"], rows)


def speeds(results):
    rows = []
    for speed in SPEEDS:
        found = [results.get(f"tests/benchmarks/{test}") for test in speed.tests]
        if None not in found:  # or else this run was not asked for it
            rows.append([speed.name, *speed.describe(found)])
    return table(["Speed", "Measured", "Goal on an H100"], rows) if rows else ""


def failures(results):
    failed = [result for result in results.values() if result["outcome"] == "failed"]
    lines = [f"{result['test']}: {result['cause'][:200]}" for result in failed[:MOST_FAILURES]]
    if len(failed) > MOST_FAILURES:
        lines.append(f"and {len(failed) - MOST_FAILURES} more")
    text = "\n".join(lines).replace(f"{Path.home()}/", "~/")  # which may hold the user's name
    return f"```text\n{text}\n```" if failed else ""
