import importlib.util
import shutil

import pytest

from tests.course import browsing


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
