"""The command that refreshes the patches, in a small project of its own."""

import subprocess

import pytest

from tests import refresh_patches

ENGINE = "".join(f"{name} = {number}\n" for number, name in enumerate("abcdefghij"))
SOLVED = ENGINE.replace("e = 4", "e = a + 40")


class Project:
    def __init__(self, root):
        self.root = root
        self.engine = root / "nanoserve/engine.py"
        self.patch = root / "docs/recipes/lab.patch"
        self.draft = root / ".refresh/lab"
        for folder in *refresh_patches.CODE, "docs/recipes":
            (root / folder).mkdir(parents=True)
            (root / folder / "__init__.py").touch()
        (root / ".gitignore").write_text(".refresh/\n.*_cache/\n")
        self.engine.write_text(ENGINE)
        self.git("init")
        self.git("add", ".")
        author = "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
        self.git(*author, "commit", "-m", "Test")
        self.engine.write_text(SOLVED)
        self.git("diff", "--unified=2", f"--output={self.patch}")
        self.engine.write_text(ENGINE)

    def git(self, *args):
        done = subprocess.run(["git", *args], cwd=self.root, check=True, capture_output=True)
        return done.stdout

    def refresh(self):
        """Returns the exit status, having checked that only a patch was touched."""
        before = self.git("status", "--short"), self.git("diff")
        status = refresh_patches.main([], self.root)
        assert (self.git("status", "--short"), self.git("diff")) == before
        return status

    def solved(self):
        self.git("apply", self.patch)
        return self.engine.read_text()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(refresh_patches, "CHECKS", refresh_patches.CHECKS[:1])  # mypy is slow
    return Project(tmp_path.resolve())


def test_a_patch_that_fits_is_unchanged(project, capsys):
    assert project.refresh() == 0
    assert capsys.readouterr().out == "lab.patch: unchanged\n"


def test_a_change_nearby_is_merged_though_it_is_not_committed(project, capsys):
    for old, new in ("c = 2", "c = 20"), ("g = 6", "g = 60"):
        project.engine.write_text(project.engine.read_text().replace(old, new))
        assert project.refresh() == 0
    assert capsys.readouterr().out == "lab.patch: refreshed\n" * 2
    assert project.solved() == SOLVED.replace("c = 2", "c = 20").replace("g = 6", "g = 60")
    assert not project.draft.exists()


def test_a_conflict_waits_for_a_person_and_keeps_their_work(project, capsys):
    project.engine.write_text(ENGINE.replace("e = 4", "e = 44"))
    before = project.patch.read_bytes()
    assert project.refresh() == 1
    assert "lab.patch: NEEDS A PERSON, in .refresh/lab" in capsys.readouterr().out

    mended = project.draft / "nanoserve/engine.py"
    for unfinished in mended.read_text() + "k = 1\n", ENGINE.replace("e = 4", "e = misspelt"):
        mended.write_text(unfinished)
        assert project.refresh() == project.refresh() == 1
        assert mended.read_text() == unfinished and project.patch.read_bytes() == before

    mended.write_text(ENGINE.replace("e = 4", "e = a + 440"))
    project.engine.write_text(project.engine.read_text().replace("g = 6", "g = 60"))
    assert project.refresh() == 0
    assert project.solved() == ENGINE.replace("e = 4", "e = a + 440").replace("g = 6", "g = 60")


def test_a_merge_that_uses_what_has_gone_needs_a_person(project, capsys):
    project.engine.write_text(ENGINE.replace("a = 0", "renamed = 0"))
    assert project.refresh() == 1
    assert "Undefined name `a`" in capsys.readouterr().out
    project.engine.write_text(ENGINE)  # an untouched draft is made afresh
    assert project.refresh() == 0


def test_a_file_that_has_moved_is_not_dropped_from_the_patch(project, capsys):
    before = project.patch.read_bytes()
    project.engine.rename(project.engine.with_name("moved.py"))
    assert project.refresh() == 1
    (project.draft / "nanoserve/moved.py").write_text(ENGINE + "k = 1\n")
    assert project.refresh() == 1
    assert "what did not apply.rej" in capsys.readouterr().out
    assert project.patch.read_bytes() == before


def test_a_fault_of_the_engine_is_not_blamed_on_the_patches(project):
    project.engine.write_text(ENGINE + "k = misspelt\n")
    with pytest.raises(SystemExit, match="The engine itself fails"):
        project.refresh()
