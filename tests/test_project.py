"""The direction of the package's imports, and every way to install it."""

import ast
import os
import shutil
import subprocess

import pytest

import nanoserve
from tests import tiny

LAYERS = ["cli", "llm", "engine", "scheduler", "worker", "runner", "loading", "options", "kernels"]
LAYERS += ["control_groups", "interrupts", "refusals"]  # plumbing, which any layer may use
FILES = [p for p in tiny.ROOT.glob("nanoserve/**/*.py") if "kernels" not in p.parts]
FILES += tiny.ROOT.glob("kernels/**/*.py")
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index"
PROGRAM = """
import nanoserve, sys
from nanoserve.kernels import reference
llm = nanoserve.LLM(sys.argv[1], device="cpu", backend="torch")  # the notebook's test has numba
params = nanoserve.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
print(reference.__file__, llm.generate([5, 6], params)[0].outputs[0].token_ids, sep="\\n")
"""


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    assert FILES
    for path in FILES:
        folders = path.relative_to(tiny.ROOT).with_suffix("").parts
        own = folders[1] if folders[0] == "nanoserve" else "kernels"
        for package, *inner in (name.split(".") for name in imports(path)):
            assert package not in ("transformers", "peft", "tests"), path
            assert package not in ("triton", "numba") or own == "kernels", path
            if package == "nanoserve" and own not in ("__init__", "generate"):
                assert LAYERS.index(inner[0]) >= LAYERS.index(own), (path, inner)


def test_the_public_names():
    assert [getattr(nanoserve, name).__name__ for name in nanoserve.__all__] == nanoserve.__all__
    assert not (tiny.ROOT / "kernels/__init__.py").exists()


def run(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree as it is now, whether or not this is one."""
    if not shutil.which("git") or not (tiny.ROOT / "nanoserve/kernels").is_symlink():
        pytest.skip("needs git, and a checkout with links")
    root = tmp_path_factory.mktemp("repository")
    for name in "nanoserve", "kernels":
        shutil.copytree(tiny.ROOT / name, root / name, symlinks=True)
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(tiny.ROOT / name, root)
    run("git", "init", cwd=root), run("git", "add", ".", cwd=root)
    author = "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    run("git", *author, "commit", "-m", "Test", cwd=root)
    return root


@pytest.mark.parametrize("way", ["wheel", "git", "no links", "no links, installed"])
@pytest.mark.slow
def test_it_runs_from_outside_the_checkout(repository, tmp_path, folder, solo, way):
    clone, place = tmp_path / "clone", tmp_path / "site"
    links = f"core.symlinks={str(not way.startswith('no links')).lower()}"
    run("git", "clone", "-c", links, repository, clone, cwd=tmp_path)
    if way == "no links":
        assert (clone / "nanoserve/kernels").is_file()
        place = clone
    else:
        source = f"git+{repository.as_uri()}" if way == "git" else clone
        if way == "wheel":
            tiny.python("-m", "pip", "wheel", *OFFLINE, "-w", tmp_path, clone)
            (source,) = tmp_path.glob("*.whl")
        tiny.python("-m", "pip", "install", *OFFLINE, "--target", place, source)
        assert not (place / "kernels").exists()
    env = os.environ | {"PYTHONPATH": str(place)}
    done = tiny.python("-c", PROGRAM, folder, env=env, cwd=folder)
    file, tokens = done.stdout.splitlines()
    assert file.startswith(str(place)) and tokens == str(solo([5, 6], tiny.greedy(4)))
