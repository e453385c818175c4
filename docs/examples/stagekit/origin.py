"""What a copy was made from, and whether that original is still the same."""

import hashlib
import re
import subprocess
from pathlib import Path

from stagekit import Refusal
from stagekit.progress import RECORD, Record


def version(project: Path) -> str:
    """Read, and not imported, since `import nanoserve` may find another project's."""
    text = (project / "nanoserve/__init__.py").read_text(encoding="utf-8")
    (found,) = re.findall(r'(?m)^__version__ = "(.*)"', text)
    return found


def commit(project: Path) -> str | None:
    """It ends in "-dirty" if some change is not committed. None outside a clone."""
    command = ["git", "--git-dir=.git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()


def fingerprints(project: Path) -> dict[str, str]:
    """One for each file of the package. nanoserve/kernels is only a link to kernels."""
    paths = [*project.glob("nanoserve/**/[!.]*.py"), *project.glob("kernels/**/[!.]*.py")]
    found = {}
    for path in sorted(paths):
        file = path.relative_to(project).as_posix()
        if not file.startswith("nanoserve/kernels/"):
            text = path.read_text(encoding="utf-8")  # so that Windows's line ends do not count
            found[file] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return found


def made_from(record: Record) -> str:
    name = f"nanoserve {record.version}"
    return f"{name} at commit {record.commit}" if record.commit else name


def news(record: Record, original: Path) -> str | None:
    """One line, if the original's package is not the one that the copy was made from."""
    now = fingerprints(original)
    changed = [file for file, then in record.fingerprints.items() if now.get(file) != then]
    if not changed:
        return None
    files = changed[0] if len(changed) == 1 else f"{changed[0]} and {len(changed) - 1} more"
    return (
        f"The original in {original} has changed since this copy was made from "
        f"{made_from(record)} ({files}), so what is borrowed may not fit. "
        'See "What is borrowed" in docs/stages.md.'
    )


def check_version(copy: Path, record: Record, original: Path) -> None:
    """One version's tests would fail another's stages, however well they were written."""
    if record.version != version(original):
        raise Refusal(
            f"{copy} was made from {made_from(record)}, and this is {version(original)}. It has "
            f"to borrow from a clone at {record.commit or record.version}: put that clone's "
            f'folder under "original" in its {RECORD}, and run this command from that clone. '
            '"What is borrowed" in docs/stages.md has the steps, and docs/changelog.md the reason.'
        )
