import importlib.util
import shutil

import pytest

from tests import tiny
from tests.course import browsing
from tests.course.timeline_runs import SMALL


@pytest.fixture(scope="module")
def chromium():
    has_programs = shutil.which("chromium") and shutil.which("chromedriver")
    if not has_programs or not importlib.util.find_spec("selenium"):
        pytest.skip("needs selenium, chromium and chromedriver")
    with browsing.chromium() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    """The console must stay empty. An error would be there, and so would a refused download."""
    yield chromium
    assert chromium.get_log("browser") == []


@pytest.fixture
def timeline(tmp_path, monkeypatch):
    """Runs timeline.py in this process. Returns its exit status and its page."""
    monkeypatch.syspath_prepend(tiny.ROOT / "docs/examples")
    monkeypatch.chdir(tmp_path)
    main = tiny.example("timeline.py").main

    def run(*arguments):
        page = tmp_path / "page.html"
        usual = ["--out", page, "--device", "cpu", "--no-freeze-gc"]
        return main(list(map(str, [*usual, *arguments]))), page

    return run


@pytest.fixture
def small(timeline, folder):
    """The same, with a tiny model and a tiny pool."""
    return lambda *arguments: timeline("--model", folder, *SMALL.split(), *arguments)
