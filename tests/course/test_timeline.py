"""docs/examples/timeline.py: what it records, and what it survives."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from PIL import Image

from nanoserve.scheduler.block_pool import BlockPool
from nanoserve.scheduler.schedule_batch import ScheduleBatch
from nanoserve.scheduler.scheduler import Scheduler
from tests import tiny
from tests.course import timeline_figures as figures
from tests.course.timeline_runs import (
    PROMPTS,
    SMALL,
    from_step_3,
    never_release,
    raise_an_error,
    write_lines,
)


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
    message = capsys.readouterr().err
    assert words in message
    assert "--out" in arguments or "page.html is not of this run" in message


# A student's scheduler.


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
    assert status == 1 and "no new token" in run["failure"]["summary"] and len(run["steps"]) == 22


def grow_the_chunk(scheduler, batch):
    """Each step starts again, and takes a token more than the one before."""
    batch.requests[0].num_computed = 0
    batch.num_tokens[0] = batch.step


def grow_the_table(scheduler, batch):
    request = batch.requests[0]
    request.num_computed = 0
    scheduler._grow(request, (len(request.block_ids) + 1) * 4, batch)


def grow_the_reply(scheduler, batch):
    batch.requests[0].max_length += 1


def drop_the_reply(scheduler, batch):
    """As a preemption might, if it took a request's tokens away with its blocks."""
    request = batch.requests[0]
    if len(request.token_ids) > request.num_prompt_tokens:
        request.token_ids.pop()
        request.num_computed -= 1


@pytest.mark.parametrize(
    "change, budget, words",
    [
        (grow_the_chunk, 4, "In 20 steps r0 started no further on"),
        (grow_the_table, 4, "In 20 steps r0 started no further on"),
        (grow_the_reply, 64, "r0 has 48 tokens, and had to end at 47"),
        (drop_the_reply, 16, "In 20 steps r0 started no further on"),
    ],
)
def test_a_run_that_would_never_end_is_stopped_soon(small, monkeypatch, change, budget, words):
    from_step_3(monkeypatch, change)
    status, page = small("--max-num-batched-tokens", budget, "--num-kv-blocks", 5000, "z" * 40)
    run = figures.run_in(page)
    assert status == 1 and words in run["failure"]["summary"]
    assert len(run["steps"]) < 25 and page.stat().st_size < 100_000


@pytest.mark.parametrize("place", ["requests", "token_ids", "block_ids", "drafts"])
def test_a_loop_without_end_inside_a_step_leaves_little_on_the_page(small, monkeypatch, place):
    def loop(scheduler, batch):
        request = batch.requests[0]
        if place == "requests":
            batch.requests += [request] * 100_000
            batch.num_tokens += [0] * 100_000
        elif place == "drafts":
            batch.drafts[request.id] = [5] * 100_000
        else:
            getattr(request, place).extend([5] * 100_000)
        signal.raise_signal(signal.SIGINT)

    from_step_3(monkeypatch, loop)
    run = figures.run_in(small("cats")[1])
    assert len(run["steps"]) == 3 and len(json.dumps(run)) < 100_000
    if place == "requests":
        assert run["steps"][-1]["warnings"] == ["r0 is in the step 100,001 times."]


def test_rubbish_among_the_tokens_is_on_the_page(small, monkeypatch):
    from_step_3(monkeypatch, lambda scheduler, batch: batch.requests[0].token_ids.append([5]))
    status, page = small("cats")
    run = figures.run_in(page)
    assert status == 1 and len(run["steps"]) == 3 and -1 in run["requests"][0]["token_ids"]


def test_a_run_that_cannot_be_drawn_leaves_no_earlier_page(small, monkeypatch, tmp_path):
    small("cats")
    from_step_3(monkeypatch, lambda scheduler, batch: setattr(batch.requests[0], "token_ids", None))
    with pytest.raises(TypeError):
        small("cats")
    assert figures.run_in(tmp_path / "page.html")["title"] == "The run could not be drawn"


def test_many_preemptions_are_progress(small):
    flags = "--max-num-batched-tokens 2 --num-kv-blocks 8 --max-tokens 24 --n 8"
    status, page = small(*flags.split(), "--no-enable-prefix-caching", "cats")
    steps = figures.run_in(page)["steps"]
    assert status == 0 and sum(len(step["preempted"]) for step in steps) >= 4
    assert not any(step["warnings"] for step in steps)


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
        ("num_free", 12, "Perhaps a block was freed too soon"),
        ("allocate", lambda self: 0, "Block 0 is at index 0 of r0's table, and also at index 1"),
        ("_hash", lambda self, request, index: bytes(index), "r0 and r1 both hold block 2"),
    ],
)
def test_silent_faults_get_warnings(small, monkeypatch, capsys, method, faulty, words):
    monkeypatch.setattr(BlockPool, method, faulty)
    _, page = small("--every", 3, *PROMPTS[:2])
    assert words in str([step["warnings"] for step in figures.run_in(page)["steps"]])
    assert "The first warning is in step" in capsys.readouterr().out


def release_but_lose(monkeypatch):
    def release(self, blocks):
        for block in blocks:
            del self.users[block]

    monkeypatch.setattr(BlockPool, "release", release)


def allocate_too_many(monkeypatch):
    from_step_3(monkeypatch, lambda scheduler, batch: batch.step == 2 and scheduler.pool.allocate())


@pytest.mark.parametrize(
    "plant, step, words",
    [
        (never_release, 6, "3 blocks have leaked (0, 1, 2), last held by r0."),
        (release_but_lose, 6, "3 blocks have leaked (0, 1, 2), last held by r0."),
        (allocate_too_many, 3, "1 block has leaked (2), last held by no request."),
    ],
)
def test_a_leak_is_told_once_in_the_step_that_makes_it(
    small, monkeypatch, capsys, plant, step, words
):
    plant(monkeypatch)
    _, page = small("zzzz")
    steps = figures.run_in(page)["steps"]
    assert len(steps) == 6
    assert [n for n, each in enumerate(steps, start=1) if each["warnings"]] == [step]
    assert f"The first warning is in step {step}. {words}" in capsys.readouterr().out


def test_a_leak_of_many_blocks_is_told_in_full(small, monkeypatch, capsys):
    never_release(monkeypatch)
    small("--max-tokens", 1, *"abcdefghij")
    blocks = "10 blocks have leaked (0, 1, 2, 3, 4, 5, 6, 7 and 2 more)"
    assert f"{blocks}, last held by r0, r1, r2" in capsys.readouterr().out


def test_a_request_that_released_a_block_is_not_blamed_for_its_later_leak(small, monkeypatch):
    from_step_3(monkeypatch, lambda scheduler, batch: batch.step == 6 and scheduler.pool.allocate())
    _, page = small("--every", 6, "--no-enable-prefix-caching", "zzzz", "q")
    assert figures.run_in(page)["steps"][6]["newly_leaked"] == {"1": None}


def test_a_request_that_is_admitted_early_has_not_leaked(small, monkeypatch):
    def schedule(self):
        """Admits whoever has blocks, and serves them when there is budget."""
        batch = ScheduleBatch(self.stats.steps, budget=4, removed=self.removed)
        for request in list(self.waiting.values()):
            self._admit(request, batch)
        for request in list(self.running.values()):
            if batch.budget > 0 and self._make_room(request, batch):
                self._take(request, batch)
        self.removed = []
        self.stats.steps += 1
        return batch

    monkeypatch.setattr(Scheduler, "schedule", schedule)
    status, page = small("zzzz", "qqqq")
    steps = figures.run_in(page)["steps"]
    assert status == 0 and len(steps[0]["work"]) == 1 and len(steps[0]["block_tables"]) == 2
    assert not any(step["warnings"] for step in steps)


def test_a_preemption_that_keeps_its_blocks_is_a_leak(small, monkeypatch):
    never_release(monkeypatch)
    status, page = small("--num-kv-blocks", 4, "zzzz", "qqqq")
    last = figures.run_in(page)["steps"][-1]
    assert status == 1 and sorted(last["preempted"]) == [0, 1]
    assert last["newly_leaked"] == {"0": 0, "1": 0, "2": 1, "3": 1}


def test_a_step_over_its_budget_gets_a_warning(small, monkeypatch):
    take = Scheduler._take

    def take_too_much(self, request, batch):
        batch.budget += 1
        take(self, request, batch)

    monkeypatch.setattr(Scheduler, "_take", take_too_much)
    _, page = small("--max-num-batched-tokens", 4, PROMPTS[0])
    (warning,) = figures.run_in(page)["steps"][0]["warnings"]
    assert warning == "The step has 5 tokens, and the budget is 4."


def copy_the_project(folder):
    for name in "nanoserve", "kernels", "docs/examples":
        shutil.copytree(tiny.ROOT / name, folder / name, symlinks=True)


def test_a_copy_of_the_project_runs_its_own_engine_whatever_its_parts_are_called(folder, tmp_path):
    copy_the_project(tmp_path)
    changes = {
        ".waiting": ".queue",
        ".running": ".active",
        ".users": ".counts",
        "self.cached": "self.idle",
        "next(iter(self.queue.values()))": "next(reversed(self.queue.values()))",  # last come first
        "self.pool.release(": "request.id == 0 or self.pool.release(",  # r0's blocks leak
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
    assert [n for n, step in enumerate(run["steps"], start=1) if step["warnings"]] == [18]
    assert "Perhaps a block was never released" in run["steps"][-1]["warnings"][0]


@pytest.mark.parametrize("file", ["scheduler/scheduler.py", "refusals.py"])
def test_code_that_does_not_import_is_on_the_page(tmp_path, file):
    copy_the_project(tmp_path)
    (tmp_path / "nanoserve" / file).write_text("def mine(:\n")
    (tmp_path / "timeline.html").write_text("earlier")
    command = [sys.executable, "docs/examples/timeline.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    failure = figures.run_in(tmp_path / "timeline.html")["failure"]
    assert result.returncode == 1 and "def mine(:" in result.stderr
    assert failure["summary"].startswith("SyntaxError") and "def mine(:" in failure["traceback"]


def test_ctrl_c_while_the_engine_starts_keeps_the_last_page(small, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(Scheduler, "reset", lambda *_: signal.raise_signal(signal.SIGINT))
    (tmp_path / "page.html").write_text("earlier")
    status, page = small("cats")
    assert status == 130 and page.read_text() == "earlier"
    assert "page.html is not of this run" in capsys.readouterr().err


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
    pictures = [committed.with_suffix(".png")]
    if scene == "scheduling":
        pictures.append(figures.README_PICTURE)
    for path in pictures:
        with Image.open(path) as picture:
            assert picture.text["page"] == figures.fingerprint(page), advice
