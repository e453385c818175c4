"""The site as its reader meets it. The tests share one build, which takes a while."""

import functools
import html
import re
from collections import Counter
from urllib.parse import unquote, urlencode

import pytest
from PIL import Image
from stagekit import course, source
from stagekit.catalogue import STAGES

from tests import tiny
from tests.course import timeline_figures
from tests.course.browsing import find, resize, wait_for

pytest.importorskip("myst_parser")

PHONE, TABLET, LAPTOP = 360, 768, 1280  # their widths


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    tiny.python("-m", "sphinx", "-W", "docs", folder, cwd=tiny.ROOT)
    return folder


@functools.cache
def read(page):
    return page.read_text(encoding="utf-8")


def visit(browser, page, width, ending=""):
    browser.get("about:blank")  # or a new ending alone would not load the page again
    resize(browser, width, 800)
    browser.get(page.as_uri() + ending)


# The pages and their order.


def test_every_link_leads_somewhere(site):
    for page in site.rglob("*.html"):
        if not page.name.startswith("timeline-"):  # whose scripts only look like links
            for target in set(re.findall(r'<[^<>]* (?:href|src)="(?!https?:)([^"]+)"', read(page))):
                path, _, anchor = unquote(target).partition("#")
                linked = (page.parent / path.partition("?")[0]).resolve() if path else page
                assert linked.is_file(), (page, target)
                assert not anchor or f'id="{anchor}"' in read(linked), (page, target)


def test_next_visits_every_page_in_the_courses_order(site):
    page, visited = site / "index.html", []
    while link := re.search(r'<link rel="next"[^>]* href="([^"]+)"', read(page)):
        page = (page.parent / link[1]).resolve()
        visited.append(page.relative_to(site).with_suffix(".md").as_posix())

    docs = tiny.ROOT / "docs"
    pages = {path.relative_to(docs).as_posix() for path in docs.rglob("*.md")}
    assert sorted(visited) == sorted(pages - {"index.md"})
    listed = [page.relative_to(docs).as_posix() for page in course.in_order()]
    assert [name for name in visited if name in listed] == listed


# The pages of source.


def shown_lines(page, is_unfolded):
    """A page of source as its reader sees it: each line's text, by the line's number."""
    text = read(page) if is_unfolded else re.sub(r"(?s)<details>.*?</details>", "", read(page))
    lines = re.findall(r'<span id="line-(\d+)"[^>]*><span class="linenos">.*?</span>(.*)', text)
    return {int(number): html.unescape(re.sub(r"<[^>]*>", "", line)) for number, line in lines}


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.name)
def test_a_solution_is_folded_under_a_warning(site, stage):
    for file in stage.functions:
        page, code = site / f"source/{file}.html", read(tiny.ROOT / file)
        assert list(shown_lines(page, is_unfolded=True).values()) == code.splitlines()
        assert f"<summary>Spoiler for stage {stage.number}:" in read(page)
        open_lines = shown_lines(page, is_unfolded=False)
        solution = {i + 1 for span in source.solution_lines(code, file, stage) for i in span}
        assert open_lines and solution and not solution & set(open_lines)


def test_a_file_that_quotes_solutions_is_folded_whole(site):
    page = site / "source/tests/course/stage_bugs.py.html"
    assert shown_lines(page, is_unfolded=True) and not shown_lines(page, is_unfolded=False)


# How many lines have a part that is out of sight, and how many take more than one row.
CUT_AND_WRAPPED = """
    document.querySelectorAll(".source details").forEach((fold) => (fold.open = true));
    const lines = [...document.querySelectorAll(".source pre > span")].map((line) => {
      const range = document.createRange();
      range.selectNodeContents(line);
      const edge = Math.min(line.parentNode.getBoundingClientRect().right, innerWidth);
      const { right, height } = range.getBoundingClientRect();
      return { isCut: right > edge, isWrapped: height > 30 };
    });
    return [lines.filter((l) => l.isCut).length, lines.filter((l) => l.isWrapped).length];
"""


@pytest.mark.parametrize("width", [PHONE, TABLET, 1024, LAPTOP, 1366, 1440, 1600, 1920])
def test_a_line_of_100_columns_is_whole(site, browser, width):
    file = "nanoserve/scheduler/scheduler.py"
    assert max(map(len, read(tiny.ROOT / file).splitlines())) >= 99
    visit(browser, site / f"source/{file}.html", width)
    num_cut, num_wrapped = browser.execute_script(CUT_AND_WRAPPED)
    assert num_cut == 0
    assert num_wrapped == 0 or width < LAPTOP


# Links to functions.

NAME = r"`([\w.]+)(?:\(\))?`"
MORE_NAMES = r"(?:(?:, | and [a-z ]*)`[\w.]+`)*"
SOURCE = r"\((?P<file>[^)#]+\.py\.html)#?(?P<anchor>[^)]*)\)"
WAYS_TO_NAME = [
    rf"\[[^]]*{NAME}[^]]*\]{SOURCE}",  # [`a`](b.py)
    rf"{NAME}{MORE_NAMES},?(?: is| does)? in \[[^]`]+\]{SOURCE}",  # `a` and `c` in [b.py]
    rf"(?<=In )\[[^]`]+\](?=\([^)]+\), {NAME}){SOURCE}",  # In [b.py], `a`
    rf"\[[^]`]+\](?=\([^)]+\), from {NAME}){SOURCE}",  # [b.py], from `a`
]
NOT_DEFINITIONS = {"nanoserve.refusals", "scale_dtype"}  # a module, and what a recipe adds


def named_links(site):
    """Every link to the source that names something: the name, the linked page, and the anchor."""
    for page in site.rglob("*.html"):
        if page.relative_to(site).parts[0] != "source":
            text = re.sub(r"(?s)<code[^>]*>(.*?)</code>", r"`\1`", read(page))
            text = re.sub(r'(?s)<a [^>]*href="([^"]+)">(.*?)</a>', r"[\2](\1)", text)
            text = " ".join(re.sub(r"<[^>]*>", "", text).split())
            for way in WAYS_TO_NAME:
                for link in re.finditer(way, text):
                    yield link[1], (page.parent / link["file"]).resolve(), link["anchor"]


def test_every_link_that_names_something_leads_to_its_definition(site):
    links = [link for link in named_links(site) if link[0] not in NOT_DEFINITIONS]
    assert len(links) > 50
    astray = []
    for name, page, anchor in links:
        number = re.search(rf'id="{anchor}" data-line="(\d+)"', read(page))
        line = shown_lines(page, is_unfolded=True)[int(number[1])] if number else ""
        if not re.match(rf"\s*(def |async def |class |self\.)?{name.split('.')[-1]}\b", line):
            astray.append((name, page.name, line))
    assert astray == []


def wait_until_in_view(browser, selector, text):
    """Until such an element holds this text, and nothing lies over it, as a phone's header can."""
    script = f"""return [...document.querySelectorAll("{selector}")].some((element) => {{
        const {{ left, top }} = element.getClientRects()[0] ?? {{ left: -9, top: -9 }};
        const isOnTop = element.contains(document.elementFromPoint(left + 50, top + 3));
        return isOnTop && element.textContent.includes("{text}");
    }})"""
    wait_for(browser, script)


def follow(browser, text):
    link = browser.find_element("link text", text)
    browser.execute_script("arguments[0].click()", link)


@pytest.mark.parametrize("width", [PHONE, LAPTOP])
def test_a_link_to_a_method_lands_on_it(site, browser, width):
    visit(browser, site / "lessons/02-life-of-a-request.html", width)
    follow(browser, "Engine._run_batch")
    wait_until_in_view(browser, ".source pre > span", "def _run_batch(")


@pytest.mark.parametrize("width", [PHONE, LAPTOP])
def test_a_link_to_a_folded_function_lands_on_its_warning(site, browser, width):
    visit(browser, site / "course.html", width)
    follow(browser, "_gumbel_max")
    wait_until_in_view(browser, "summary:has(:target)", "Spoiler for stage 13")
    assert browser.find_elements("css selector", "details[open]") == []
    find(browser, "summary:has(:target)").click()
    wait_until_in_view(browser, ".source pre > span", "def _gumbel_max(")


# Figures.

# For each figure: its file, its width, and whether it is all in sight before and after scrolling.
FIGURES = """
    const edge = document.documentElement.clientWidth;
    return [...document.querySelectorAll("article img")].map((image) => {
      const endsInSight = () => image.getBoundingClientRect().right <= edge + 1;
      const fits = endsInSight();
      image.closest("p").scrollLeft = 9999;
      return [image.getAttribute("src"), image.width, fits, endsInSight()];
    });
"""


def text_height(figure, width):
    """Of most of the figure's text, in pixels, when the figure is shown at this width."""
    if figure.suffix == ".png":  # a timeline
        with Image.open(figure) as picture:
            return 12 * timeline_figures.SCALE * width / picture.width
    own_width = float(re.search(r'viewBox="0 0 ([\d.]+)', read(figure))[1])
    sizes = re.findall(r'font-size(?:="|: )([\d.]+)', read(figure)) or ["10"]  # matplotlib's
    return float(Counter(sizes).most_common(1)[0][0]) * width / own_width


def test_every_figure_can_be_read_on_a_phone_and_fits_a_laptop(site, browser):
    pages = [page for page in site.rglob("*.html") if "_images/" in read(page)]
    assert len(pages) > 15
    for page in pages:
        visit(browser, page, PHONE)
        for file, width, _, can_scroll_to_its_end in browser.execute_script(FIGURES):
            assert text_height(page.parent / file, width) >= 10, file
            assert can_scroll_to_its_end, file
        resize(browser, LAPTOP, 800)
        for file, width, fits, _ in browser.execute_script(FIGURES):
            is_a_thumbnail = page == site / "index.html"  # as the next test checks
            assert is_a_thumbnail or text_height(page.parent / file, width) >= 10, file
            assert fits, file


@pytest.mark.parametrize("name, larger", [("timeline-readme", "timeline-"), ("loads-pages",) * 2])
def test_the_front_page_opens_with_two_thumbnails_that_enlarge(site, browser, name, larger):
    visit(browser, site / "index.html", LAPTOP)
    thumbnail = find(browser, f'img[src*="{name}"]')
    assert thumbnail.rect["y"] + thumbnail.rect["height"] < 700
    thumbnail.click()
    assert find(browser, f'img[src*="{larger}"]').rect["width"] > 800


# Timelines.

LESSONS = ["lessons/02-life-of-a-request.html", "lessons/03-scheduling.html"]


def wait_in_the_timeline(browser, script):
    browser.switch_to.frame(find(browser, "iframe.timeline"))
    timeline_figures.wait_until_drawn(browser)
    wait_for(browser, script)
    browser.switch_to.default_content()


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_timelines_frame_fits_it(site, browser, lesson):
    fits = "return Math.abs(innerHeight - document.body.getBoundingClientRect().height) <= 1"
    visit(browser, site / lesson, LAPTOP)
    for width in LAPTOP, PHONE, TABLET, 1920:
        resize(browser, width, 800)
        browser.execute_script("document.querySelector('iframe').scrollIntoView()")
        frame, column = find(browser, "iframe").rect, find(browser, "article").rect
        assert frame["width"] == pytest.approx(column["width"], abs=1)
        assert frame["x"] + frame["width"] <= width
        wait_in_the_timeline(browser, fits)


@pytest.fixture(params=["light", "dark"])
def system_theme(browser, request):
    preference = {"name": "prefers-color-scheme", "value": request.param}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [preference]})
    yield
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})
    browser.execute_script("localStorage.clear()")
    assert all(entry["level"] == "INFO" for entry in browser.get_log("browser"))  # Furo's toggle


def test_a_timeline_follows_the_sites_theme(site, browser, system_theme):
    is_dark = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) < 128"

    def check():
        site_is_dark = browser.execute_script(f"return {is_dark}")
        wait_in_the_timeline(browser, f"return Number({is_dark}) === {int(site_is_dark)}")
        return site_is_dark

    visit(browser, site / LESSONS[0], LAPTOP)
    system_is_dark = check()
    toggle = "document.querySelector('.theme-toggle').click()"
    browser.execute_script(toggle)
    assert check() != system_is_dark
    visit(browser, site / LESSONS[1], LAPTOP)  # which starts in the chosen theme
    assert check() != system_is_dark
    for _ in "the system's theme by choice", "auto":
        browser.execute_script(toggle)
        assert check() == system_is_dark


@pytest.mark.parametrize("width", [PHONE, LAPTOP])
def test_a_link_to_a_heading_below_a_timeline_lands_on_it(site, browser, width):
    visit(browser, site / LESSONS[1], width, "#elsewhere")
    wait_for(browser, "return document.querySelector('iframe').style.height")
    wait_until_in_view(browser, "h2", "Elsewhere")


# The search.

TAUGHT_BY = {
    "lessons/00-map": ["KV cache", "kv-cache", "prefill"],
    "lessons/01-roofline": ["roofline", "arithmetic intensity", "memory bound"],
    "lessons/02-life-of-a-request": ["continuous batching"],
    "lessons/03-scheduling": [
        "chunked prefill",
        "prefix caching",
        "preemption",
        "paged attention",
        "block table",
    ],
    "lessons/04-latency": ["TTFT", "goodput", "latency"],
    "lessons/05-three-batches": ["ForwardBatch", "persistent batch", "ragged batch"],
    "lessons/07-warm-up": ["warm-up", "warmup", "CUDA graphs"],
    "lessons/08-sleep": ["sleep", "GRPO"],
    "lessons/09-gpu-hardware": ["HBM", "occupancy", "shared memory"],
    "lessons/12-sampling-kernel": ["top-p", "top k"],
    "lessons/14-speculative-decoding": ["speculative decoding"],
    "lessons/15-structured-outputs-and-lora": ["structured outputs", "LoRA"],
    "lessons/17-tensor-parallelism": ["tensor parallelism"],
    "lessons/18-server": ["tool calls"],
    "ladder/attention-2-online-softmax": ["online softmax"],
    "ladder/attention-4-grouped-heads": ["GQA"],
    "ladder/attention-5-split-kv": ["split-KV"],
    "ladder/attention-6-causal": ["flash attention"],
    "ladder/rope": ["RoPE"],
    "ladder/sampling-2-gumbel-max": ["Gumbel-max"],
    "labs/6-int8-weights": ["quantization"],
    "labs/8-mixture-of-experts": ["MoE"],
}


def search(browser, site, term):
    """The addresses of the first three results."""
    browser.get((site / "search.html").as_uri() + "?" + urlencode({"q": term}))
    script = """
        const links = [...document.querySelectorAll("ul.search li > a")];
        const isDone = links.length >= 3 || document.querySelector(".search-summary")?.innerText;
        return isDone && { addresses: links.slice(0, 3).map((a) => a.getAttribute("href")) };
    """
    return wait_for(browser, script)["addresses"]


@pytest.mark.parametrize(
    ("term", "page"), [(term, page) for page, terms in TAUGHT_BY.items() for term in terms]
)
def test_a_search_leads_to_the_page_that_teaches_the_term(site, browser, term, page):
    assert f"{page}.html" in [address.partition("#")[0] for address in search(browser, site, term)]


def test_a_search_leads_to_the_terms_own_heading(site, browser):
    assert search(browser, site, "disaggregation")[0] == (
        "lessons/19-todays-engines.html#separate-machines-for-prefill-and-decode"
    )
