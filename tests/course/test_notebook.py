"""The notebook's cells, run as on Colab: from a zip file, in an environment of their own."""

import os
import shutil
import site
import subprocess
import venv
import zipfile

import pytest

from tests import tiny

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")


def archive(target):
    """As `git archive` makes one, but of the working tree. A link becomes a file with its path."""
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=tiny.ROOT, text=True)
    with zipfile.ZipFile(target, "w") as zipped:
        for name in filter(None, listing.split("\0")):
            path = tiny.ROOT / name
            zipped.writestr(name, os.readlink(path) if path.is_symlink() else path.read_bytes())


def environment(folder):
    """It sees our packages, as Colab has torch already. What it installs stays in the folder."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text("\n".join(site.getsitepackages()), encoding="utf-8")
    return folder / "bin"


@tiny.needs_triton
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_it_goes_from_the_install_to_a_picture(tmp_path, monkeypatch):
    archive(tmp_path / "nanoserve.zip")
    programs = environment(tmp_path / "venv")
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    register = "-m", "ipykernel", "install", "--prefix", tmp_path, "--name", "new"
    subprocess.run([programs / "python", *register], check=True)
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "share/jupyter"))

    notebook = nbformat.read(tiny.ROOT / "docs/examples/first_kernel.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="new", timeout=900)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert list(tmp_path.glob("venv/lib/*/site-packages/nanoserve-*")), printed
    assert "Paris" in printed and "Right: all 8 numbers agree" in printed, printed
    (picture,) = [output["data"] for output in outputs if "data" in output]
    assert "program 0" in picture["image/svg+xml"]
    assert ("nanoserve's GPU check" if tiny.DEVICE == "cuda" else "has no GPU") in printed
