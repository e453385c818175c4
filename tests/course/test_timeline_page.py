"""The page that docs/examples/timeline.py writes, in a real browser."""

import re
import shutil

import pytest

from nanoserve.scheduler.block_pool import BlockPool
from nanoserve.scheduler.scheduler import Scheduler
from tests.course import timeline_figures as figures
from tests.course.browsing import find, press, resize, texts
from tests.course.timeline_runs import (
    PROMPTS,
    from_step_3,
    never_release,
    raise_an_error,
    write_lines,
)

AWKWARD = [
    "</script><script>document.title = 'broken'</script>",
    "<!-- <script> <img src=x onerror=\"document.title = 'broken'\"> &amp; $run ${style}",
    "one\u2028two\u2029three\x00\x1b[31m\x7f\r\n",
    "\u202eabc שלום עולם مرحبا 🦊",
]
SCHEDULING = figures.FIGURES / "timeline-scheduling.html"


def chosen(browser):
    return int(texts(browser, "#step-number")[0].split()[1]), texts(browser, ".row.chosen b")[0]


def test_keys_and_clicks(browser):
    figures.visit(browser, SCHEDULING)
    press(browser, "LEFT", "RIGHT", "RIGHT", "RIGHT", "LEFT")
    assert chosen(browser) == (3, "r0")
    find(browser, "#next").click()
    assert chosen(browser) == (4, "r0")
    find(browser, '.row[data-request="1"] .prefill').click()
    assert chosen(browser) == (2, "r1")
    press(browser, "DOWN", "DOWN", "END", "RIGHT")
    assert chosen(browser) == (len(figures.run_in(SCHEDULING)["steps"]), "r2")
    press(browser, "HOME")
    find(browser, ".block.held").click()
    assert chosen(browser) == (1, "r0")
    find(browser, "#slider").send_keys("")
    press(browser, "RIGHT")  # once, though the slider has arrow keys of its own
    assert chosen(browser) == (2, "r0")


@pytest.mark.parametrize("focus", ["body", "#chart", "#next", "#slider", "#whole-run", "#query"])
def test_the_keys_work_wherever_the_focus_is(browser, many, focus):
    figures.visit(browser, many, "#step=5&request=5")
    browser.execute_script("arguments[0].focus()", find(browser, focus))
    assert browser.switch_to.active_element == find(browser, focus)
    press(browser, "RIGHT", "RIGHT", "LEFT", "DOWN", "DOWN", "UP")
    assert chosen(browser) == (6, "r6")
    press(browser, "END")
    assert chosen(browser) == (len(figures.run_in(many)["steps"]), "r6")
    press(browser, "HOME")
    assert chosen(browser) == (1, "r6")


def test_a_reload_keeps_the_step_and_the_request(browser):
    def reloaded():
        browser.refresh()
        figures.wait_until_drawn(browser)
        return chosen(browser)

    figures.visit(browser, SCHEDULING)
    num_visited = browser.execute_script("return history.length")
    press(browser, "RIGHT", "RIGHT", "DOWN")
    assert reloaded() == (3, "r1")
    find(browser, '.row[data-request="2"] .preempted').click()
    assert reloaded() == (8, "r2")
    find(browser, "#slider").click()  # in its middle
    before = chosen(browser)
    assert before != (8, "r2") and reloaded() == before
    assert browser.execute_script("return history.length") == num_visited  # Back still leaves


@pytest.mark.parametrize(
    "ending, expected",
    [("#request=2", (1, "r2")), ("#step=4&request=99", (4, "r0")), ("#step=x", (1, "r0"))],
)
def test_an_address_from_another_run_or_by_hand(browser, ending, expected):
    figures.visit(browser, SCHEDULING, ending)
    assert chosen(browser) == expected


def test_the_panels_show_the_chosen_step(browser):
    figures.visit(browser, SCHEDULING, "#step=3")
    assert texts(browser, '.row[data-request="1"] .prefill') == ["+4", "1"]
    assert "finds 8 tokens in the prefix cache" in texts(browser, "#story li")[2]
    assert texts(browser, ".block.shared .owners") == ["r0r1r2"] * 2
    assert texts(browser, ".block.shared .contents") == ["Here is a fact", " about our world:"]
    assert texts(browser, "#request mark") == [" the east"]
    assert "[r0, r1, r2]" in texts(browser, "#ScheduleBatch dd")
    assert "[12, 12, 8]" in texts(browser, "#ModelWorkerBatch dd")
    assert texts(browser, "#ForwardBatch .word") == [" the", " are", " birds", " can"]
    boxes = [find(browser, f"#batches section:nth-child({n})").rect for n in (1, 2, 3)]
    assert len({box["y"] for box in boxes}) == 1  # side by side


def test_the_pool_on_the_page_is_the_engines_in_every_step(browser, small, monkeypatch):
    """The page works the pool out from the changes, and never sees `users`."""
    pools = []
    verify = Scheduler.verify

    def note_pool(self, *arguments):
        kinds = dict.fromkeys(range(12), "empty") | dict.fromkeys(self.pool.cached, "cached")
        kinds |= {block: "held" if n == 1 else "shared" for block, n in self.pool.users.items()}
        pools.append(list(kinds.values()))
        return verify(self, *arguments)

    monkeypatch.setattr(Scheduler, "verify", note_pool)
    flags = "--max-num-batched-tokens 8 --num-speculative-tokens 3 --max-tokens 20 --n 2 --every 5"
    figures.visit(browser, small(*flags.split(), *PROMPTS)[1])
    step_through = """return Array.from({ length: arguments[0] }, () => {
        const kinds = [...document.querySelectorAll(".block")].map((box) => box.classList[1]);
        document.getElementById("next").click();
        return kinds;
    })"""
    assert browser.execute_script(step_through, len(pools)) == pools
    assert {kind for pool in pools for kind in pool} == {"empty", "cached", "held", "shared"}
    assert texts(browser, "#rows .preempted")


def test_text_stays_text(browser, small, tmp_path):
    reply = AWKWARD[0] + " <!-- \u2028 שלום"
    options = {"structured_outputs": {"choice": [reply]}, "ignore_eos": False, "max_tokens": 99}
    lines = [{"prompt": prompt, "sampling_params": options} for prompt in AWKWARD]
    path = write_lines(tmp_path / "awkward.jsonl", lines)
    _, page = small("--input", path, "--num-kv-blocks", 48, "--block-size", 16)
    figures.visit(browser, page, "#step=999")
    expected = [
        *AWKWARD[:2],
        r"one\u2028two\u2029three\u0000\u001b[31m\u007f\r\n",
        r"\u202eabc שלום עולם مرحبا 🦊",
    ]
    assert texts(browser, "#rows bdi") == expected
    for number, prompt in enumerate(expected):
        find(browser, f'.row[data-request="{number}"] b').click()
        assert texts(browser, "#request bdi") == [prompt, reply.replace("\u2028", r"\u2028")]
    assert browser.title == "The engine, step by step"
    assert len(texts(browser, "script")) == 2 and not texts(browser, "img")


def test_an_emoji_is_whole_though_its_bytes_are_several_tokens(browser, small, tmp_path):
    options = {"structured_outputs": {"choice": ["🦊é🦊"]}, "ignore_eos": False}
    lines = [
        {"prompt": "🐍", "sampling_params": options | {"max_tokens": 99}},
        {"prompt": "🐍", "sampling_params": options | {"max_tokens": 8}},  # which cuts the last fox
    ]
    _, page = small("--input", write_lines(tmp_path / "foxes.jsonl", lines), "--block-size", 16)
    figures.visit(browser, page)
    chips = []
    for _ in figures.run_in(page)["steps"]:
        assert "\ufffd" not in find(browser, "main").get_attribute("outerHTML")
        chips += texts(browser, "#story .chosen .token")
        press(browser, "RIGHT")
    assert "".join(chips).startswith("⋯⋯⋯🦊⋯é⋯⋯⋯🦊")
    assert "🐍🦊é🦊" in texts(browser, ".block .contents")[0]
    press(browser, "DOWN")
    assert texts(browser, "#request mark") == ["🦊é⋯"]
    press(browser, "HOME")
    assert "⋯⋯⋯🐍" in "".join(texts(browser, "#ForwardBatch .word"))


# Faults.


@pytest.mark.parametrize("every, first_faulty, num_steps", [(3, 6, 9), (0, 6, 6)])
def test_leaked_blocks_are_drawn_with_their_last_holder(
    browser, small, monkeypatch, every, first_faulty, num_steps
):
    """With --every 0, both replies end in the last step."""
    never_release(monkeypatch)
    figures.visit(browser, small("--every", every, "zzzz", "qqqq")[1])
    assert chosen(browser) == (first_faulty, "r0")
    assert "last held by r0" in find(browser, "#first-warning").text
    assert "last held by r0" in find(browser, "#warnings").text
    assert texts(browser, ".block.leaked.chosen .owners") == ["leaked r0"] * 3
    press(browser, "END")
    assert chosen(browser) == (num_steps, "r0")
    assert sorted(texts(browser, ".block.leaked .owners")) == ["leaked r0"] * 3 + ["leaked r1"] * 3
    assert texts(browser, "#pool-counts") == ["0 held (0 shared), 6 free (0 cached), 6 leaked"]
    assert find(browser, "#leak-bars").rect["height"] > 0
    press(browser, "HOME")
    assert not texts(browser, ".block.leaked")


def test_a_run_opens_at_its_first_fault_and_not_at_the_failure_that_follows(
    browser, small, monkeypatch
):
    never_release(monkeypatch)
    status, page = small("--num-kv-blocks", 5, "--arrivals", "1,7", "zzzz", "qqqq")
    figures.visit(browser, page)
    assert status == 1 and chosen(browser) == (6, "r0")
    find(browser, "#failure-step").click()
    assert chosen(browser) == (len(figures.run_in(page)["steps"]), "r1")


def test_a_run_that_grows_without_end_has_a_page_that_says_so(browser, small, monkeypatch):
    def go_on(scheduler, batch):
        batch.requests[0].max_length += 1

    from_step_3(monkeypatch, go_on)
    figures.visit(browser, small("--num-kv-blocks", 5000, "zzzz")[1])
    assert chosen(browser) == (7, "r0")
    assert find(browser, "#failure-summary").text == "r0 has 12 tokens, and had to end at 11."


def test_a_failure_while_the_engine_starts_replaces_the_last_page(browser, small, monkeypatch):
    def my_pool(*arguments):
        raise ValueError("<b>mine</b>")

    small("cats")
    monkeypatch.setattr(BlockPool, "__init__", my_pool)
    status, page = small("cats")
    figures.visit(browser, page)
    shown = find(browser, "body").text
    assert status == 1 and browser.title == "The engine did not start"
    assert "ValueError: <b>mine</b>" in shown and "in my_pool" in shown
    assert not find(browser, "#chart").is_displayed()
    press(browser, "RIGHT", "DOWN")  # which must leave the console empty


def test_a_failed_run_opens_at_its_error(browser, small, monkeypatch):
    from_step_3(monkeypatch, raise_an_error)
    figures.visit(browser, small(*PROMPTS)[1])
    assert chosen(browser) == (3, "r0")
    assert find(browser, "#failure-summary").text == "KeyError: '<b>mine</b>'"
    assert "in raise_an_error" in texts(browser, "#traceback")[0]
    assert "[r0, r1, r2]" in texts(browser, "#ScheduleBatch dd")
    assert texts(browser, "#ForwardBatch") == ["The step did not get this far."]


# Many requests.


@pytest.fixture(scope="module")
def pages_of_many():
    return {}


@pytest.fixture
def many(request, pages_of_many, small, tmp_path):
    """A page of 200 requests, of which 8 run at a time unless the test says otherwise."""
    max_num_seqs = getattr(request, "param", 8)
    if max_num_seqs not in pages_of_many:
        lines = [{"prompt": f"no. {number}: {PROMPTS[number % 3]}"} for number in range(200)]
        flags = (
            f"--max-tokens 32 --block-size 16 --num-kv-blocks 5000 --max-num-seqs {max_num_seqs}"
        )
        path = write_lines(tmp_path / "many.jsonl", lines)
        _, pages_of_many[max_num_seqs] = small("--input", path, *flags.split())
    return pages_of_many[max_num_seqs]


def is_in_view(browser, selector):
    """Whether a click near its left end would land on it: nothing has clipped or covered it."""
    script = """const box = arguments[0].getClientRects()[0];
        const found = document.elementFromPoint(box.x + 3, box.y + box.height / 2);
        return arguments[0].contains(found)"""
    return browser.execute_script(script, find(browser, selector))


@pytest.mark.parametrize("many", [256, 8], indirect=True)
def test_200_requests_make_a_small_page(browser, many):
    assert many.stat().st_size < 400_000
    figures.visit(browser, many, "#step=20")
    assert len(texts(browser, "#rows .row")) == 200
    # The browser's work follows the number of elements. None is made for each step or each token.
    assert len(texts(browser, "#rows *")) < 200 * 10
    overflow = "const c = arguments[0]; return c.scrollHeight - c.clientHeight"
    assert browser.execute_script(overflow, find(browser, "#chart")) == 0  # the whole run shows
    assert is_in_view(browser, ".row.chosen bdi")  # and only the chosen row has room for its name


def test_the_chosen_request_stays_in_view_while_the_chart_follows_the_work(browser, many):
    figures.visit(browser, many, "#request=100")
    find(browser, "#whole-run").click()
    for key, at_work in ("END", 199), ("HOME", 7):
        press(browser, key)
        assert is_in_view(browser, '.row.chosen[data-request="100"] b')
        assert is_in_view(browser, f'.row[data-request="{at_work}"] b')
    press(browser, "DOWN")
    for number in 100, 101, 102:
        assert is_in_view(browser, f'.row[data-request="{number}"] b')


def test_a_request_is_found_by_its_text_or_its_name(browser, many):
    def search(text):
        find(browser, "#query").clear()
        find(browser, "#query").send_keys(text)
        return chosen(browser)[1], texts(browser, "#matches")[0]

    run = figures.run_in(many)
    figures.visit(browser, many)
    assert search("NO. 157:") == ("r157", "1 of 1")
    assert "r157 is admitted" in find(browser, "#story .chosen").text
    assert search("r15") == ("r15", "1 of 1")
    assert search("no such words")[1] == "no match"
    assert search(": cats") == ("r2", "1 of 66")
    press(browser, "ENTER", "ENTER")
    step, name = chosen(browser)
    assert name == "r8"
    press(browser, "LEFT", "ESCAPE", "RIGHT")  # the first only moves the caret
    assert chosen(browser) == (step + 1, "r8")
    word = re.search("[a-z]{4}", "".join(request["reply"] for request in run["requests"][100:]))[0]
    found = run["requests"][int(search(word)[0].removeprefix("r"))]
    assert word in (found["reply"] + found["label"]).lower()


@pytest.mark.parametrize("many", [256], indirect=True)
def test_the_batches_have_every_request_and_show_the_chosen_one(browser, many):
    steps = figures.run_in(many)["steps"]
    number = next(n for n, step in enumerate(steps, start=1) if len(step["work"]) == 200)
    figures.visit(browser, many, f"#step={number}&request=190")
    resize(browser, 1200, 2500)
    names = [f"r{request}" for request in range(200)]
    assert f"[{', '.join(names)}]" in texts(browser, "#ScheduleBatch dd")
    assert texts(browser, "#ForwardBatch tr.first th") == names
    assert texts(browser, "#ScheduleBatch .chosen")[0] == "r190"
    assert texts(browser, "#ModelWorkerBatch .chosen")[0] == "190"
    for part in "#ScheduleBatch .chosen", "#ForwardBatch tr.chosen", "#story .chosen":
        assert is_in_view(browser, part)


# In a frame.


@pytest.mark.parametrize("width", [320, 700, 1400])
def test_it_works_in_an_iframe_of_any_width(browser, tmp_path, width):
    shutil.copy(SCHEDULING, tmp_path / "inner.html")
    frame = f'<iframe src="inner.html#step=15" width="{width}" height="600"></iframe>'
    lesson = tmp_path / "lesson.html"
    lesson.write_text(f'<!doctype html><p style="height: 3000px">A lesson</p>{frame}')
    resize(browser, 1500, 800)
    browser.get(lesson.as_uri())
    browser.switch_to.frame(0)
    figures.wait_until_drawn(browser)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    chart, cursor = find(browser, "#chart").rect, find(browser, "#cursor").rect
    assert chart["x"] < cursor["x"] < chart["x"] + chart["width"]
    browser.switch_to.default_content()
    assert browser.execute_script("return scrollY") == 0  # the lesson has not jumped to it
    browser.switch_to.frame(0)
    find(browser, "#previous").click()
    press(browser, "LEFT")
    assert chosen(browser) == (13, "r0")
