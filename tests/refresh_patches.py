"""Fits the labs' and the recipes' patches to the engine as it is now, committed or not.

    python tests/refresh_patches.py              all of them
    python tests/refresh_patches.py PATCH ...    only these

Each patch is merged into a scratch copy, checked with ruff and mypy, and written again. One that
needs a person is left as it was, and its copy stays in .refresh/. Mend the files there, and run
this again. Nothing else is changed: neither your files nor git's index.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PATCHES = "docs/labs/solutions/*.patch", "docs/recipes/*.patch"
CODE = "nanoserve", "kernels", "tests"  # the folders that a patch may change
CHECKS = [
    ["ruff", "check", "--no-cache", "--output-format=concise", *CODE],
    ["ruff", "format", "--no-cache", "--check", *CODE],
    ["mypy"],
]


class Draft:
    """A scratch copy with one patch in it. It has an index of its own in the project's git."""

    def __init__(self, root, patch):
        self.root = root
        self.patch = patch
        self.folder = root / ".refresh" / patch.stem
        self.notes = root / ".refresh" / ".notes" / patch.stem

    def git(self, *args, files=None, check=True):
        """Run git on the files of the draft, or on those in another folder."""
        files = files or self.folder
        command = ["git", f"--git-dir={self.root / '.git'}", f"--work-tree={files}", *args]
        env = os.environ | {"GIT_INDEX_FILE": str(self.notes / "index")}
        done = subprocess.run(command, cwd=files, env=env, capture_output=True)
        if check and done.returncode != 0:
            sys.exit(f"git {args[0]} failed: {done.stderr.decode()}")
        return done

    def snapshot(self, files=None):
        """Git's name for the files as they are now."""
        self.git("add", "--all", files=files)
        return self.git("write-tree", files=files).stdout.decode().strip()

    def begin(self):
        """Copy the project, and merge the patch into it."""
        self.discard()
        self.folder.mkdir(parents=True)
        self.notes.mkdir(parents=True)
        self.git("read-tree", "HEAD")  # it knows which files are links, where the disk does not
        (self.notes / "base").write_text(self.snapshot(files=self.root))
        self.git("checkout-index", "--all", "--index")
        self._merge()
        (self.notes / "as left").write_text(self.snapshot())

    def _merge(self):
        apply = "apply", "-C1", self.patch
        if self.git(*apply, "--3way", check=False).returncode == 0 or self.conflicts():
            return
        # A file has gone, or git lacks the one that the patch was made for. Take what still fits.
        attempt = self.git(*apply, "--reject", check=False)
        if attempt.returncode != 0:
            (self.folder / "what did not apply.rej").write_bytes(attempt.stderr)

    def is_edited(self):
        """By a person, since an earlier run left it."""
        as_left = self.notes / "as left"
        return self.folder.is_dir() and as_left.exists() and as_left.read_text() != self.snapshot()

    def conflicts(self):
        problems = []
        for path in sorted(self.folder.rglob("*.py")):
            if re.search(rb"(?m)^<{7} ", path.read_bytes()):
                problems.append(f"Settle the conflict in {path.relative_to(self.folder)}")
        for path in sorted(self.folder.rglob("*.rej")):
            problems.append(f"Carry over by hand, and delete: {path.relative_to(self.folder)}")
        return problems

    def problems(self):
        return self.conflicts() or failed_checks(self.folder, self.root)

    def write_patch(self):
        base = (self.notes / "base").read_text()
        diff = self.git("diff-tree", "--unified=2", base, self.snapshot(), "--", *CODE)
        self.patch.write_bytes(diff.stdout)

    def discard(self):
        for folder in self.folder, self.notes:
            shutil.rmtree(folder, ignore_errors=True)


def failed_checks(folder, root):
    """What ruff or mypy finds. A merge can succeed and still call a function that has gone."""
    env = os.environ | {"MYPY_CACHE_DIR": str(root / ".mypy_cache")}
    for check in CHECKS:
        command = [sys.executable, "-m", *check]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode != 0:
            return (done.stdout + done.stderr).splitlines()
    return []


def refresh(draft):
    """Returns what a person has to do in the draft, which is nothing if the patch was written."""
    if draft.is_edited():
        if problems := draft.problems():
            return problems
        draft.write_patch()  # and merge that in turn, as the engine may have changed meanwhile
    draft.begin()
    if problems := draft.problems():
        return problems
    draft.write_patch()
    draft.discard()
    return []


def main(names, root=ROOT):
    """The exit status is 1 if a patch needs a person."""
    patches = [path.resolve() for pattern in PATCHES for path in sorted(root.glob(pattern))]
    chosen = [Path(name).resolve() for name in names] or patches
    for path in chosen:
        if path not in patches:
            sys.exit(f"{path} is not a patch. They are {' and '.join(PATCHES)}.")
    if problems := failed_checks(root, root):
        sys.exit("\n".join(["The engine itself fails a check. Mend that first.", *problems]))

    status = 0
    for patch in chosen:
        before = patch.read_bytes()
        draft = Draft(root, patch)
        if problems := refresh(draft):
            status = 1
            print(f"{patch.name}: NEEDS A PERSON, in {draft.folder.relative_to(root)}")
            print(*(f"    {line}" for line in problems), sep="\n", flush=True)
        else:
            verdict = "unchanged" if patch.read_bytes() == before else "refreshed"
            print(f"{patch.name}: {verdict}", flush=True)
    if status:
        print("Mend the files in those folders, and run this again.")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
