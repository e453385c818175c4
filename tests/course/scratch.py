"""A scratch copy of the project, in which a patch can be applied and its tests run.

This file is also a pytest plug-in for those runs. It notes where each of our modules came from, so
that no run can pass, or fail, on the installed nanoserve instead of the copy's.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PARTS = "nanoserve", "kernels", "tests", "docs", "pyproject.toml"
IMPORTED = "imported.json"


def pytest_sessionfinish():
    ours = [name for name in sys.modules if name.partition(".")[0] in ("nanoserve", "tests")]
    files = [getattr(sys.modules[name], "__file__", None) for name in ours]
    Path(IMPORTED).write_text(json.dumps([os.path.realpath(file) for file in files if file]))


class Scratch:
    def __init__(self, folder):
        """Numba's cache comes along. Its files are named by a hash of their sources."""
        self.folder = folder.resolve()
        for part in PARTS:
            if (ROOT / part).is_dir():
                no_bytecode = shutil.ignore_patterns("*.pyc")  # it has the original's paths in it
                shutil.copytree(ROOT / part, folder / part, symlinks=True, ignore=no_bytecode)
            else:
                shutil.copy(ROOT / part, folder)
        self.git("init")  # or else `git apply` would look for a repository above the folder

    def git(self, *args):
        return subprocess.run(["git", *args], cwd=self.folder, capture_output=True, text=True)

    def apply(self, patch, *options):
        done = self.git("apply", "-C1", *options, patch)
        advice = "Run python tests/refresh_patches.py"
        assert done.returncode == 0, f"{patch.name} no longer applies. {advice}\n{done.stderr}"

    def edit(self, file, old, new):
        path = self.folder / file
        text = path.read_text("utf-8")
        assert text.count(old) == 1, f"{file} should have {old!r} once"
        path.write_text(text.replace(old, new), "utf-8")

    def python(self, *args):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        env["PYTHONPATH"] = str(self.folder)
        env["CI"] = env["BUILD_NUMBER"] = ""  # with either, pytest prints more than a student sees
        env.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # another test process shares the cores
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        command = [sys.executable, *map(str, args)]
        return subprocess.run(command, cwd=self.folder, env=env, timeout=1800, **output)

    def pytest(self, *args):
        options = "-q", "--benchmark-quiet", "--basetemp", self.folder / "tmp"
        done = self.python("-m", "pytest", "-p", "tests.course.scratch", *options, *args)
        assert (self.folder / IMPORTED).exists(), done.stdout
        files = [Path(file) for file in json.loads((self.folder / IMPORTED).read_text())]
        strays = [file for file in files if not file.is_relative_to(self.folder)]
        assert not strays, f"The copy imported code that is not its own, such as {strays[0]}"
        assert self.folder / "nanoserve/engine/engine.py" in files, done.stdout
        return done

    def check_style(self):
        """Ruff and mypy, as CI runs them on the engine. mypy checks its cache against the files."""
        if (ROOT / ".mypy_cache").is_dir():
            shutil.copytree(ROOT / ".mypy_cache", self.folder / ".mypy_cache")
        folders = "nanoserve", "kernels", "tests"
        for command in (
            ["ruff", "check", *folders],
            ["ruff", "format", "--diff", *folders],
            ["mypy"],
        ):
            done = self.python("-m", *command)
            assert done.returncode == 0, done.stdout
        shutil.rmtree(self.folder / ".mypy_cache")  # it is large


def changed_files(patch):
    return re.findall(r"(?m)^\+\+\+ b/(.*)$", patch.read_text("utf-8"))
