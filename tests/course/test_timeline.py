"""docs/examples/timeline.py: what it records, what it survives, and its page in a real browser."""

import json
import shutil
import signal

import pytest
from PIL import Image

from nanoserve.scheduler.block_pool import BlockPool
from nanoserve.scheduler.scheduler import Scheduler
from tests import tiny
from tests.course import timeline_figures as figures
from tests.course.browsing import find, press, resize, texts

SMALL = "--raw --temperature 0 --ignore-eos --max-tokens 6 --block-size 4 --num-kv-blocks 12"
PROMPTS = "the quick brown fox jumps over", "hello world again and more", "cats"
AWKWARD = [
    "</script><script>document.title = 'broken'</script>",
    "<!-- <script> <img src=x onerror=\"document.title = 'broken'\"> &amp; $run ${style}",
    "one\u2028two\u2029three\x00\x1b[31m\x7f\r\n",
    "\u202eabc שלום עולם مرحبا 🦊",
]


@pytest.fixture
def timeline(tmp_path, monkeypatch):
    """Runs the program in this process. Returns its exit status and its page."""
    monkeypatch.syspath_prepend(figures.PROGRAM.parent)
    monkeypatch.chdir(tmp_path)
    main = tiny.example("timeline.py").main

    def run(*arguments):
        page = tmp_path / "page.html"
        usual = ["--out", page, "--device", "cpu", "--no-freeze-gc"]
        return main(list(map(str, [*usual, *arguments]))), page

    return run


@pytest.fixture
def small(timeline, folder):
    return lambda *arguments: timeline("--model", folder, *SMALL.split(), *arguments)


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def all_work(run):
    return [work for step in run["steps"] for work in step["work"]]


def steps_with(run, event):
    """By request, the number of the step in which it arrived or finished."""
    return {i: n for n, step in enumerate(run["steps"], start=1) for i in step[event]}


# The recording.


def test_it_records_what_the_engine_did(small, folder):
    flags = "--max-num-batched-tokens 8 --num-speculative-tokens 3 --max-tokens 24 --n 2"
    status, page = small(*flags.split(), *PROMPTS)
    run, work = figures.run_in(page), all_work(figures.run_in(page))
    options = {"block_size": 4, "num_kv_blocks": 12, "max_num_batched_tokens": 8}
    llm = tiny.engine(folder, speculative_config={"num_speculative_tokens": 3}, **options)
    expected = tiny.samples(llm, list(PROMPTS), tiny.greedy(24, n=2))
    stats = llm.stats()
    assert status == 0 and run["failure"] is None
    assert [request["reply"] for request in run["requests"]] == [s.text for s in expected]
    assert len(run["steps"]) == stats.steps
    assert sum(len(step["preempted"]) for step in run["steps"]) == stats.preemptions > 0
    assert sum(len(each["drafts"]) for each in work) == stats.draft_tokens > 0
    assert sum(each["accepted"] for each in work) == stats.accepted_draft_tokens
    assert sum(each["gained"] for each in work) == 6 * 24
    assert not any(step["warnings"] for step in run["steps"])


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("", {0: 1, 1: 1, 2: 1}),
        ("--every 2", {0: 1, 1: 3, 2: 5}),
        ("--arrivals 4,1,2", {0: 4, 1: 1, 2: 2}),
        ("--arrivals 1,100,102", {0: 1, 1: 7, 2: 9}),  # the idle time is skipped
    ],
)
def test_arrivals(small, flags, expected):
    _, page = small(*flags.split(), *PROMPTS)
    assert steps_with(figures.run_in(page), "arrived") == expected


def test_prompts_from_a_file_and_after_two_dashes(timeline, small, folder, tmp_path):
    lines = [{"prompt": "cats", "sampling_params": {"max_tokens": 2}}]
    lines += [{"messages": [{"role": "user", "content": "hello"}]}]
    path = write_lines(tmp_path / "prompts.jsonl", lines)
    run = figures.run_in(timeline("--model", folder, "--ignore-eos", "--input", path)[1])
    assert steps_with(run, "finished") == {0: 2, 1: 32}
    assert [request["label"] for request in run["requests"]] == ["cats", "hello"]
    assert run["requests"][1]["prompt"] == "<s>user: hello\nassistant:"
    (request,) = figures.run_in(small("--", "--out")[1])["requests"]
    assert request["prompt"] == "--out"


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("--output x cats", "--output is for"),
        ("--chat", "--chat is for"),
        ("--explain", "--explain is for"),
        ("--trace x", "--trace is for"),
        ("--logprobs 0", "--logprobs is for"),
        ("--prompt-logprobs 0", "--prompt-logprobs is for"),
        ("--logprobs-mode processed_logprobs", "--logprobs-mode is for"),
        ("--input scored.jsonl", "line 1: the page has no use for logprobs"),
        ("--input wrong.jsonl", "max_tokens must be of type int"),
        ("--input missing.txt", "missing.txt"),
        ("--input page.html", "would overwrite the input"),
        ("--prompt-key text", "Add --input"),
        ("--wibble", "--wibble"),
        ("--scene tour cats", "prompts of its own"),
        ("--arrivals 1,2 cats", "2 steps for 1 prompts"),
        ("--arrivals 0 cats", "--arrivals must be from 1"),
        ("--every -1 cats", "--every must be from 0"),
        ("--step-timeout -1", "--step-timeout must be from 0"),
        ("--out page.svg", "must name a .html file"),
        ("--out missing/page.html", "Cannot write in missing"),
        ("cats " + "z" * 60, "prompt 2: The prompt has 61 tokens"),
    ],
)
def test_bad_input_is_refused_and_the_last_page_is_kept(small, tmp_path, capsys, arguments, words):
    for name, options in {"scored": {"logprobs": 1}, "wrong": {"max_tokens": "a"}}.items():
        write_lines(tmp_path / f"{name}.jsonl", [{"prompt": "a", "sampling_params": options}])
    (tmp_path / "page.html").write_text("earlier")
    status, page = small(*arguments.split())
    assert status == 2 and page.read_text() == "earlier"
    assert words in capsys.readouterr().err


# A student's scheduler.


def from_step_3(monkeypatch, change):
    """Calls change(scheduler, batch) at the end of `Scheduler.schedule`."""
    schedule = Scheduler.schedule

    def changed(self):
        batch = schedule(self)
        if batch.step >= 2:
            change(self, batch)
        return batch

    monkeypatch.setattr(Scheduler, "schedule", changed)


def raise_an_error(scheduler, batch):
    raise KeyError("<b>mine</b>")


def never_end(scheduler, batch):
    while True:
        pass


def press_ctrl_c(scheduler, batch):
    signal.raise_signal(signal.SIGINT)


def terminate(scheduler, batch):
    signal.raise_signal(signal.SIGTERM)


def choose_nobody(scheduler, batch):
    batch.requests.clear()
    batch.num_tokens.clear()


def put_in_rubbish(scheduler, batch):
    batch.requests[:] = [None, "r1"]


@pytest.mark.parametrize(
    "change, expected_status, words, num_batches",
    [
        (raise_an_error, 1, "KeyError: '<b>mine</b>'", 1),
        (never_end, 1, "had not ended after 3 s", 1),
        (press_ctrl_c, 130, "interrupted", 1),
        (terminate, 143, "interrupted", 1),
        (choose_nobody, 1, "The scheduler chose no request", 2),
        (put_in_rubbish, 1, "AttributeError", 1),
    ],
)
def test_a_step_that_fails_is_the_last_on_the_page(
    small, monkeypatch, capsys, change, expected_status, words, num_batches
):
    small("cats")  # so that no kernel is compiled while the watchdog waits
    from_step_3(monkeypatch, change)
    status, page = small("--step-timeout", 3 if change is never_end else 0, *PROMPTS)
    run = figures.run_in(page)
    assert status == expected_status
    assert [len(step["batches"]) for step in run["steps"]] == [3, 3, num_batches]
    assert words in run["failure"]["summary"] and words in capsys.readouterr().out
    if change not in (choose_nobody, put_in_rubbish):
        assert f"in {change.__name__}" in run["failure"]["traceback"]
        assert len(run["steps"][-1]["work"]) == 3


def test_steps_that_go_round_in_a_circle_are_stopped(small, monkeypatch):
    def forget(scheduler, batch):
        batch.requests[0].num_computed = 0

    from_step_3(monkeypatch, forget)
    status, page = small("--max-num-batched-tokens", 2, PROMPTS[0])
    run = figures.run_in(page)
    assert status == 1 and "no new token" in run["failure"]["summary"] and len(run["steps"]) == 21


def test_a_long_prefill_is_progress(small):
    status, page = small("--max-num-batched-tokens", 1, "z" * 40)
    assert status == 0 and len(figures.run_in(page)["steps"]) == 46


def test_a_failure_in_taking_a_request_is_on_the_page(small, monkeypatch):
    monkeypatch.setattr(Scheduler, "add", lambda self, request: 1 / 0)
    status, page = small("cats")
    assert status == 1 and "ZeroDivisionError" in figures.run_in(page)["failure"]["summary"]


def test_no_kernel_is_given_a_block_outside_the_pool(small, monkeypatch):
    monkeypatch.setattr(BlockPool, "allocate", lambda self: 12)
    status, page = small("cats")
    run = figures.run_in(page)
    assert status == 1 and len(run["steps"][0]["batches"]) == 3
    assert "block_table has 12, and the cache has 0 to 11" in run["failure"]["summary"]


@pytest.mark.parametrize(
    "method, faulty, words",
    [
        ("release", lambda self, blocks: None, "never released"),
        ("allocate", lambda self: 0, "Block 0 is at index 0 of r0's table, and also at index 1"),
        ("_hash", lambda self, request, index: bytes(index), "r0 and r1 both hold block 2"),
    ],
)
def test_silent_faults_get_warnings(small, monkeypatch, capsys, method, faulty, words):
    monkeypatch.setattr(BlockPool, method, faulty)
    _, page = small("--every", 3, *PROMPTS[:2])
    assert words in str([step["warnings"] for step in figures.run_in(page)["steps"]])
    assert "The first warning is in step" in capsys.readouterr().out


def test_a_step_over_its_budget_gets_a_warning(small, monkeypatch):
    take = Scheduler._take

    def take_too_much(self, request, batch):
        batch.budget += 1
        take(self, request, batch)

    monkeypatch.setattr(Scheduler, "_take", take_too_much)
    _, page = small("--max-num-batched-tokens", 4, PROMPTS[0])
    (warning,) = figures.run_in(page)["steps"][0]["warnings"]
    assert warning == "The step has 5 tokens, and the budget is 4."


def test_a_copy_of_the_project_runs_its_own_engine_whatever_its_parts_are_called(folder, tmp_path):
    for name in "nanoserve", "kernels", "docs/examples":
        shutil.copytree(tiny.ROOT / name, tmp_path / name, symlinks=True)
    changes = {
        ".waiting": ".queue",
        ".running": ".active",
        ".users": ".counts",
        "self.cached": "self.idle",
        "next(iter(self.queue.values()))": "next(reversed(self.queue.values()))",  # last come first
        "    new_adapters: dict": "    mine: int = 42\n    new_adapters: dict",
    }
    for name in "scheduler.py", "block_pool.py", "schedule_batch.py":
        path = tmp_path / "nanoserve/scheduler" / name
        for old, new in changes.items():
            path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    flags = [*SMALL.split(), "--max-num-seqs", 1, "--backend", "torch", "--model", folder]
    # The original is on PYTHONPATH, which would win even over an installed one.
    tiny.python("docs/examples/timeline.py", *flags, *PROMPTS, cwd=tmp_path)
    run = figures.run_in(tmp_path / "timeline.html")
    assert steps_with(run, "finished") == {2: 6, 1: 12, 0: 18}
    assert run["steps"][0]["batches"]["ScheduleBatch"]["fields"]["mine"] == "42"


# The real model.


def test_the_tour_shows_everything(timeline):
    status, page = timeline()
    run = figures.run_in(page)
    work = all_work(run)
    assert status == 0 and {each["kind"] for each in work} == {"prefill", "decode", "drafts"}
    assert len(run["steps"][0]["work"]) < len(run["steps"][0]["arrived"])  # one waits
    assert any(each["start"] + each["count"] < each["known"] for each in work)  # a chunk
    assert any(each["admitted"] and each["start"] for each in work)  # a shared prefix
    assert any(each["accepted"] for each in work)
    assert any(step["preempted"] for step in run["steps"])


@pytest.mark.parametrize("scene", figures.PICTURED)
def test_the_figures_are_up_to_date(timeline, scene):
    advice = "Run python -m tests.course.timeline_figures."
    _, page = timeline("--scene", scene)
    committed = figures.FIGURES / f"timeline-{scene}.html"
    assert figures.fingerprint(committed) == figures.fingerprint(page), advice
    with Image.open(committed.with_suffix(".png")) as picture:
        assert picture.text["page"] == figures.fingerprint(page), advice


# The page, in a browser.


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


def test_a_failed_run_opens_at_its_error(browser, small, monkeypatch):
    from_step_3(monkeypatch, raise_an_error)
    figures.visit(browser, small(*PROMPTS)[1])
    assert chosen(browser) == (3, "r0")
    assert find(browser, "#failure-summary").text == "KeyError: '<b>mine</b>'"
    assert "in raise_an_error" in texts(browser, "#traceback")[0]
    assert "[r0, r1, r2]" in texts(browser, "#ScheduleBatch dd")
    assert texts(browser, "#ForwardBatch") == ["The step did not get this far."]


@pytest.mark.parametrize("max_num_seqs", [256, 8])
def test_200_requests_make_a_small_page(browser, small, tmp_path, max_num_seqs):
    lines = [{"prompt": f"{number} {PROMPTS[number % 3]}"} for number in range(200)]
    flags = f"--max-tokens 32 --block-size 16 --num-kv-blocks 5000 --max-num-seqs {max_num_seqs}"
    _, page = small("--input", write_lines(tmp_path / "many.jsonl", lines), *flags.split())
    assert page.stat().st_size < 400_000
    figures.visit(browser, page, "#step=20")
    assert len(texts(browser, "#rows .row")) == 200
    # The browser's work follows the number of elements. None is made for each step or each token.
    assert len(texts(browser, "#rows *")) < 200 * 10
    overflow = "const c = arguments[0]; return c.scrollHeight - c.clientHeight"
    assert browser.execute_script(overflow, find(browser, "#chart")) == 0  # the whole run shows
    find(browser, "#whole-run").click()
    find(browser, "#chart").send_keys("")
    press(browser, "END")
    chart, last_row = find(browser, "#chart").rect, find(browser, "#rows .row:last-child").rect
    assert chart["y"] < last_row["y"] < chart["y"] + chart["height"]  # it follows the work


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
