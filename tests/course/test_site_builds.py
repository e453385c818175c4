"""The site builds in a student's copy, and a second build into a folder shows every change."""

import shutil

import pytest
from stagekit import copying
from stagekit.catalogue import STAGES

from tests import tiny
from tests.course.browsing import find, texts, wait_for

pytest.importorskip("myst_parser")

SMALL_COURSE = {
    "README.md": "# A small course\n",
    "docs/index.md": "",
    "docs/course.md": "# The course\n\n## Week 1\n\n[One](one.md) [Two](two.md) [G](glossary.md)\n",
    "docs/glossary.md": "# Glossary\n",
    "docs/one.md": """# One

[`step`](../code.py), and `Engine.run` in [code.py](../code.py).

[![A run](figures/timeline-batching.png)](figures/timeline-batching.html)
""",
    "docs/two.md": "# Two\n",
    "docs/figures/timeline-batching.html": "The old run",
    "docs/figures/timeline-scheduling.html": "",
    "code.py": "def step():\n    pass\n",
}
CHANGES = {  # which leave one.md as it is
    "docs/glossary.md": "# Glossary\n\n| Warp | Some threads. | [1](one.md) |\n",
    "docs/two.md": "# Second\n\n[new.py](../new.py)\n",
    "docs/figures/timeline-batching.html": "The new run",
    "code.py": "class Engine:\n    def run(self):\n        pass\n\n\ndef step(new):\n    pass\n",
    "new.py": "def half_written(\n",
}


def read(page):
    return page.read_text(encoding="utf-8")


def write_and_build(project, files):
    for name, text in files.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text, encoding="utf-8")
    tiny.python("-m", "sphinx", "-W", "docs", "site", cwd=project)


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    for folder in "docs/extensions", "docs/examples/stagekit":
        shutil.copytree(tiny.ROOT / folder, project / folder)
    shutil.copy(tiny.ROOT / "docs/conf.py", project / "docs")
    write_and_build(project, SMALL_COURSE)
    write_and_build(project, CHANGES)
    return project / "site"


@pytest.mark.parametrize(("link", "line"), [("step", "def step(new)"), ("code.py", "def run(")])
def test_a_link_follows_a_function_that_has_moved_or_is_new(rebuilt, browser, link, line):
    browser.get((rebuilt / "one.html").as_uri())
    browser.find_element("link text", link).click()
    assert line in find(browser, ":target + span").text


def test_a_newly_linked_file_gets_its_page_even_if_it_is_half_written(rebuilt, browser):
    browser.get((rebuilt / "two.html").as_uri())
    browser.find_element("link text", "new.py").click()
    assert "def half_written(" in find(browser, ".source").text


def test_the_timeline_and_the_menu_are_the_new_ones(rebuilt, browser):
    browser.get((rebuilt / "one.html").as_uri())
    assert "Second" in texts(browser, ".sidebar-tree a")
    browser.switch_to.frame(0)
    assert texts(browser, "body") == ["The new run"]


def test_the_search_has_the_new_glossary(rebuilt, browser):
    browser.get((rebuilt / "search.html").as_uri() + "?q=warp")
    assert wait_for(browser, "return document.querySelector('ul.search a')?.textContent") == "One"


def test_the_site_builds_in_a_students_copy(tmp_path):
    """With -W, a link to a page or a file that the copy lacks would fail it."""
    copy, site = tmp_path / "copy", tmp_path / "site"
    copying.make_copy(copy, STAGES)
    tiny.python("-m", "sphinx", "-W", "docs", site, cwd=copy)
    scheduler = read(site / "source/nanoserve/scheduler/scheduler.py.html")
    assert "Stage 4: write Scheduler.schedule" in scheduler and "Spoiler" not in scheduler
    assert "1-shortest-first.patch, in the original" in read(site / "labs.html")
    lesson = read(site / "lessons/03-scheduling.html")
    assert "Next in the course:" in lesson and "block_pool.py.html" not in lesson
