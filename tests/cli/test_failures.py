"""A run that ends early loses no finished result, its own or an earlier run's."""

import json
from pathlib import Path

import pytest

from nanoserve.engine.engine import Engine
from nanoserve.loading.prompts import PromptReader
from nanoserve.worker import warmup
from tests import tiny

EARLIER = '{"prompt": "earlier"}\n' * 50


@pytest.fixture
def job(tmp_path):
    """The flags of a run whose first reply is slow, so that the 20 others wait behind it."""
    lines = [{"prompt": "slow", "sampling_params": {"max_tokens": 99}}] + [{"prompt": "a"}] * 20
    (tmp_path / "in.json").write_text(json.dumps(lines))
    return "--input", tmp_path / "in.json", "--output", tmp_path / "out", "--ignore-eos"


def fail_in_step(monkeypatch, number, error):
    def step(engine, step=Engine.step):
        if engine.stats().steps == number:
            raise error
        return step(engine)

    monkeypatch.setattr(Engine, "step", step)


def prompts_in(path):
    return [json.loads(line)["prompt"] for line in Path(path).read_text("utf-8").splitlines()]


@pytest.mark.parametrize("has_earlier_results", [False, True])
@pytest.mark.parametrize(
    "error, status", [(KeyboardInterrupt, 130), (RuntimeError, 4), (ValueError, 4), (OSError, 4)]
)
def test_the_last_line_says_what_was_saved_and_where(
    run, job, tmp_path, monkeypatch, error, status, has_earlier_results
):
    if has_earlier_results:
        (tmp_path / "out").write_text(EARLIER)
    fail_in_step(monkeypatch, 10, error)
    _, err = run(*job, status=status)
    saved, _, place = err.splitlines()[-1].removesuffix("]").partition(" are in ")
    assert "20 of 21 prompts" in saved and prompts_in(place) == ["a"] * 20
    assert ("Traceback" in err) == (status == 4)
    if has_earlier_results:
        assert (tmp_path / "out").read_text() == EARLIER
    else:
        assert place == str(tmp_path / "out")


def test_a_third_run_spares_the_second_too(run, job, tmp_path, monkeypatch):
    (tmp_path / "out").write_text(EARLIER)
    fail_in_step(monkeypatch, 10, KeyboardInterrupt)
    run(*job, status=130), run(*job, status=130)
    assert sorted(len(prompts_in(path)) for path in tmp_path.glob("out*")) == [20, 20, 50]


@tiny.needs_linux
def test_a_whole_run_replaces_the_results_and_keeps_the_link_and_the_mode(run, job, tmp_path):
    (target := tmp_path / "private").write_text(EARLIER)
    target.chmod(0o600)
    (tmp_path / "out").symlink_to(target)
    run(*job)
    assert prompts_in(target) == ["slow"] + ["a"] * 20 and target.stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.json", "out", "private"]
    assert (tmp_path / "out").is_symlink()


@pytest.mark.parametrize("error", [ValueError, TypeError, FileNotFoundError])
@pytest.mark.parametrize("owner, name", [(warmup, "run_model"), (PromptReader, "read")])
def test_a_bug_in_an_edit_shows_its_traceback(run, folder, monkeypatch, error, owner, name):
    def my_edit(*args):
        raise error("mine")

    monkeypatch.setattr(owner, name, my_edit)
    _, err = run("a", status=4)
    assert "in my_edit" in err and err.endswith(f"{error.__name__}: mine\n")
    with pytest.raises(error, match="^mine$") as raised:
        tiny.engine(folder).generate("a")
    assert raised.traceback[-1].name == "my_edit"
