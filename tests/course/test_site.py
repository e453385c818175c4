"""The site builds without a warning, its links lead somewhere, and "Next" follows the course."""

import functools
import re
from urllib.parse import unquote

import pytest

from tests import tiny

pytest.importorskip("myst_parser")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    tiny.python("-m", "sphinx", "-W", "docs", folder, cwd=tiny.ROOT)
    return folder


@functools.cache
def read(page):
    return page.read_text(encoding="utf-8")


def test_every_link_leads_somewhere(site):
    for page in site.rglob("*.html"):
        if not page.name.startswith("timeline-"):  # whose scripts only look like links
            for target in set(re.findall(r'<[^<>]* (?:href|src)="(?!https?:)([^"]+)"', read(page))):
                path, _, anchor = unquote(target).partition("#")
                linked = (page.parent / path.partition("?")[0]).resolve() if path else page
                assert linked.is_file(), (page, target)
                assert not anchor or f'id="{anchor}"' in read(linked), (page, target)


def test_next_visits_every_page_in_the_readmes_order(site):
    page, visited = site / "index.html", []
    while link := re.search(r'<link rel="next"[^>]* href="([^"]+)"', read(page)):
        page = (page.parent / link[1]).resolve()
        visited.append(page.relative_to(site).with_suffix(".md").as_posix())

    docs = tiny.ROOT / "docs"
    pages = {path.relative_to(docs).as_posix() for path in docs.rglob("*.md")}
    assert sorted(visited) == sorted(pages - {"index.md"})
    course = read(tiny.ROOT / "README.md").partition("## The course")[2]
    listed = re.findall(r"\(docs/([^)#]+\.md)\)", course.partition("\n## ")[0])
    assert [name for name in visited if name in listed] == listed


def test_a_link_to_a_function_lands_on_it(site):
    link = re.search(
        r'href="([^"#]+)#(line-\d+)"><code[^>]*><span[^>]*>Engine\._run_batch<',
        read(site / "00-map.html"),
    )
    line = read(site / link[1]).partition(f'id="{link[2]}"')[2].partition("\n")[0]
    assert "def _run_batch(self" in re.sub(r"<[^>]*>", "", line)


@pytest.mark.parametrize("lesson", ["01-life-of-a-request", "03-scheduling"])
def test_the_timeline_is_inside_the_lesson(site, lesson):
    assert '<iframe class="timeline" src="timeline-' in read(site / f"{lesson}.html")


def test_the_search_knows_the_lessons(site):
    assert '"goodput"' in read(site / "searchindex.js")
