"""The numba back end's threads: sharing out tasks, how many there are, and their life and end."""

import gc
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numba
import pytest
import torch

from nanoserve import control_groups
from nanoserve.kernels.cpu import jobs, machine_code, thread_pool, threads
from tests import tiny

pytestmark = pytest.mark.skipif(tiny.DEVICE != "cpu", reason="these run on a machine without a GPU")
PROMPTS = [tiny.prompt(5 + 9 * i, i) for i in range(6)]
START = """
import os, sys, threading, torch
from nanoserve.kernels.cpu import thread_pool
from tests import tiny
thread_pool.allowed_cores = lambda: set(range(16))
thread_pool.container_quotas = list
torch.set_num_threads(3)
def run(llm):
    return tiny.tokens(llm, [tiny.prompt(5 + 9 * i, i) for i in range(6)], tiny.greedy(30))
"""


@pytest.fixture
def sixteen_cores(monkeypatch, tmp_path):
    """A machine that seems to have them, with no quota, on which PyTorch has four threads."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(control_groups, "ROOT", tmp_path)
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@contextmanager
def pool_of(num_threads, num_ranks=1):
    torch.set_num_threads(num_threads)
    with closing(thread_pool.Pool(num_ranks)) as own:
        own.call(int)  # starts the helpers
        yield own


def run(llm):
    llm.reset_prefix_cache()
    return tiny.tokens(llm, PROMPTS, tiny.greedy(8))


def helpers_of(llm):
    return list(llm.engine.worker.threads.helpers)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@threads.threaded("i8[::1], i8")
def count_tasks(start, end, counts, amount):
    for task in range(start, end):
        counts[task] += amount


@threads.threaded("i8[::1], i8")
def fail_at(start, end, counts, task):
    if start <= task < end:
        raise ValueError("planted")
    counts[start:end] = 1


@threads.threaded("i8[::1], i8[::1], i8")
def meet(start, end, absent, met, failing):
    """Each task waits for all to have begun, so each needs a thread of its own."""
    machine_code.subtract(absent, 0, end - start)
    while machine_code.load_acquire(absent, 0) > 0:
        machine_code.yield_core()
    met[start] = machine_code.load_acquire(absent, 0) == 0
    if start <= failing < end:
        raise ValueError("planted")


def all_threads_meet(own, failing=-1):
    """From their sleep. It may fail by chance, if the caller loses its core just as they wake."""
    wait_until(lambda: len(own.sleepers) == len(own.helpers))
    count = len(own.helpers) + 1
    absent, met = torch.tensor([count]), torch.zeros(count, dtype=torch.int64)
    giving_up = threading.Timer(5, absent.fill_, [-1])
    giving_up.start()
    try:
        own.call(meet, count, absent, met, failing)
    finally:
        giving_up.cancel()
    return bool(met.all())


# Sharing out tasks.


@pytest.mark.parametrize("num_threads", [1, 2, 3, 16])
def test_each_task_is_done_exactly_once_before_the_launch_returns(sixteen_cores, num_threads):
    """Launches follow each other at once, so that a late helper meets the next one's board."""
    sizes = [0, 1, 2, 3, 15, 16, 17, 63, 64, 65, 1000, 100_003]

    def launch_all():
        for amount, size in enumerate(random.Random(0).choices(sizes, k=1000), start=1):
            counts = torch.zeros(size + 1, dtype=torch.int64)
            count_tasks(size, counts, amount)
            assert (counts[:size] == amount).all() and counts[size] == 0

    with pool_of(num_threads) as own:
        own.call(launch_all)


@pytest.mark.parametrize("num_threads", [2, 16])
def test_every_helper_takes_part_even_after_it_has_slept(sixteen_cores, num_threads):
    with pool_of(num_threads) as own:
        for _ in range(2):
            assert any(all_threads_meet(own) for attempt in range(5))


def test_a_launch_does_not_wait_for_a_helper_that_never_comes(sixteen_cores, monkeypatch):
    may_go_on = threading.Event()
    monkeypatch.setattr(jobs, "help_until_idle", lambda board, thread: may_go_on.wait())
    counts = torch.zeros(1000, dtype=torch.int64)
    with pool_of(4) as own:
        own.call(count_tasks, 1000, counts, 1)
        may_go_on.set()
    assert counts.tolist() == [1] * 1000


@pytest.mark.parametrize("failing", [0, 3], ids=["the caller's", "a helper's"])
def test_an_error_in_a_task_reaches_the_caller_and_the_pool_goes_on(sixteen_cores, failing):
    with pool_of(4) as own:
        with pytest.raises(ValueError, match="planted"):
            all_threads_meet(own, failing)
        counts = torch.zeros(1000, dtype=torch.int64)
        with pytest.raises(ValueError, match="planted"):
            own.call(fail_at, 1000, counts, 333 * failing)
        counts.zero_()
        own.call(count_tasks, 1000, counts, 1)  # twice, if the failure were still on the board
        assert counts.tolist() == [1] * 1000
        assert all(helper.is_alive() for helper in own.helpers)


@pytest.mark.slow
def test_compiled_for_arm_the_board_has_acquires_and_releases():
    """An x86 orders memory unasked, so nothing that runs here would miss them.

    LLVM ends the process if it meets an instruction that only x86 has.
    """
    program = """
import numba
from llvmlite import binding as llvm
from numba.core.codegen import CPUCodeLibrary

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
arm = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(features="+lse")
texts, finish = [], CPUCodeLibrary._finalize_final_module
def keep_text(library):  # before it is fitted to this machine
    texts.append(str(library._final_module))
    library._finalized = True
    library._get_module_for_linking()  # keeps a copy for its callers
    finish(library)
CPUCodeLibrary._finalize_final_module = keep_text
from nanoserve.kernels.cpu import jobs
for function in jobs.run_job, jobs.help_until_idle:
    numba.njit("(i8[:, ::1], i8)")(function.py_func)
    module = llvm.parse_assembly(texts[-1])
    module.triple, module.data_layout = arm.triple, str(arm.target_data)
    print(*set(arm.emit_assembly(module).split()))
"""
    callers, helpers = (
        set(line.split()) for line in tiny.python("-c", program).stdout.splitlines()
    )
    assert callers >= {"ldar", "stlr", "ldaddal"} and helpers >= {"ldar", "ldaddal"}


# How many threads.


def test_it_follows_torchs_count_and_the_tokens_stay(sixteen_cores, folder):
    with tiny.engine(folder) as llm:
        results = []
        for count, num_helpers in (1, 0), (64, 15), (3, 2):
            torch.set_num_threads(count)
            results.append(run(llm))
            assert (torch.get_num_threads(), len(helpers_of(llm))) == (count, num_helpers)
    assert results[0] == results[1] == results[2]


@tiny.needs_linux
def test_it_follows_the_affinity(folder, monkeypatch):
    monkeypatch.setattr(thread_pool, "container_quotas", list)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    cores = os.sched_getaffinity(0)

    def in_its_own_thread():
        with tiny.engine(folder) as llm:
            for allowed in cores, {min(cores)}, set(sorted(cores)[-2:]):
                os.sched_setaffinity(0, allowed)
                run(llm)
                theirs = [os.sched_getaffinity(helper.native_id) for helper in helpers_of(llm)]
                assert theirs == [allowed] * (len(allowed) > 1)

    with ThreadPoolExecutor(1) as executor:
        executor.submit(in_its_own_thread).result()


V1_GROUP = "3:cpu,cpuacct:/docker/1f\n2:cpuset:/\n0::/"


@pytest.mark.parametrize(
    "groups, files, num_threads",
    [
        ("0::/", {"cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "125000 50000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "800000 100000"}, 4),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        (V1_GROUP, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 4),
        (V1_GROUP, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        (V1_GROUP, {"cpu/docker/cpu.cfs_quota_us": 3000, "cpu/docker/cpu.cfs_period_us": 1000}, 3),
    ],
)
def test_it_follows_a_containers_quota(sixteen_cores, tmp_path, groups, files, num_threads):
    laid_out = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (laid_out | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    with pool_of(4) as own:
        assert len(own.helpers) == num_threads - 1


def test_ranks_share_the_quota(sixteen_cores, monkeypatch):
    monkeypatch.setattr(thread_pool, "container_quotas", lambda: [6])
    with pool_of(4, num_ranks=2) as own:
        assert len(own.helpers) == 2


# The caller's settings.


def test_pytorch_is_on_one_thread_only_in_the_step_and_only_for_its_caller(sixteen_cores, folder):
    seen = set()

    def look(batch):
        with ThreadPoolExecutor(1) as new_thread:
            seen.add((torch.get_num_threads(), new_thread.submit(torch.get_num_threads).result()))
        raise KeyboardInterrupt

    settings = torch.__config__.parallel_info()
    with tiny.engine(folder) as llm, pytest.raises(KeyboardInterrupt):
        llm.engine.worker.runner.run = look
        run(llm)
    assert seen == {(1, 4)}
    assert torch.__config__.parallel_info() == settings


@tiny.needs_linux
def test_steps_start_none_of_pytorchs_threads(sixteen_cores, folder):
    """Each thread that calls PyTorch gets threads of its own, so a new one shows any use."""

    def count_new_threads(llm):
        torch.get_num_threads()
        before = set(os.listdir("/proc/self/task"))
        tiny.tokens(llm, [tiny.prompt(200, i) for i in range(8)], tiny.greedy(3, logprobs=2))
        return len(set(os.listdir("/proc/self/task")) - before)

    with tiny.engine(folder) as llm, ThreadPoolExecutor(1) as executor:
        assert executor.submit(count_new_threads, llm).result() == len(helpers_of(llm)) == 3


@tiny.needs_linux
def test_ctrl_c_at_any_moment_leaves_the_pool_and_the_settings_sound(sixteen_cores):
    counts = torch.zeros(1000, dtype=torch.int64)
    settings = torch.__config__.parallel_info()
    delays = random.Random(0)
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with closing(thread_pool.Pool()) as own:
            own.call(count_tasks, 1000, counts, 1)
            for _ in range(1000):
                try:
                    signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 2e-4), 10)
                    while True:
                        own.call(count_tasks, 1000, counts, 1)
                except KeyboardInterrupt:  # a notebook holds on to it, so look before it is freed
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    assert torch.__config__.parallel_info() == settings
                    assert thread_pool.CURRENT.pool is None
                    assert (counts == counts[0]).all()  # no launch was left half done
    finally:
        signal.signal(signal.SIGALRM, handler)


# Their life and end.


@tiny.needs_linux
@pytest.mark.parametrize("level", [None, 1, 2])
def test_an_idle_or_sleeping_engine_uses_no_processor(sixteen_cores, folder, level):
    with tiny.engine(folder) as llm:
        run(llm)
        if level is not None:
            llm.sleep(level)
        clocks = [time.pthread_getcpuclockid(helper.ident) for helper in helpers_of(llm)]

        def is_still():
            before = list(map(time.clock_gettime_ns, clocks))
            time.sleep(0.1)
            return list(map(time.clock_gettime_ns, clocks)) == before

        assert len(clocks) == 3
        wait_until(is_still)


def test_an_engines_helpers_end_when_it_is_closed_or_dropped(sixteen_cores, folder):
    closed, dropped = tiny.engine(folder), tiny.engine(folder)
    expected = run(closed)
    run(dropped)
    first, second = helpers_of(closed), helpers_of(dropped)
    closed.close()
    assert [helper.is_alive() for helper in first + second] == [False] * 3 + [True] * 3
    assert run(dropped) == expected
    del dropped
    assert not any(helper.is_alive() for helper in second)


def test_closing_stops_a_helper_that_is_still_looking(sixteen_cores):
    """Beside busy programs, its last looks could take seconds."""

    def do_nothing(kernel, arguments, start, end):
        pass

    entry = threads._compiled(do_nothing, *[numba.int64] * 4)

    def tasks_left_by_a_helper(board):
        board[jobs.JOB, jobs.ENTRY] = threads._address(entry)
        board[1, jobs.LEFT] = 5
        jobs.help_until_idle(board, 1)
        return board[1, jobs.LEFT]

    with pool_of(2) as own:
        assert tasks_left_by_a_helper(own.board.numpy().copy()) == 0
    assert tasks_left_by_a_helper(own.board.numpy()) == 5


def test_the_collector_may_close_an_engine_on_its_own_helper(sixteen_cores, folder, monkeypatch):
    may_collect = threading.Event()
    monkeypatch.setattr(jobs, "help_until_idle", lambda *_: may_collect.wait() and gc.collect())
    errors = []
    monkeypatch.setattr("sys.unraisablehook", errors.append)
    cycle = [tiny.engine(folder)]
    cycle.append(cycle)
    run(cycle[0])
    helpers = helpers_of(cycle[0])
    gc.disable()
    try:
        del cycle
        may_collect.set()
        wait_until(lambda: not any(helper.is_alive() for helper in helpers))
    finally:
        gc.enable()
    assert errors == []


def test_two_engines_in_two_threads(sixteen_cores, folder):
    def serve(llm):
        return [run(llm) for _ in range(5)], torch.get_num_threads()

    with tiny.engine(folder) as one, tiny.engine(folder) as other, ThreadPoolExecutor(2) as two:
        assert list(two.map(serve, [one, other])) == [([run(one)] * 5, 4)] * 2


@tiny.needs_linux
@pytest.mark.slow
def test_a_forked_child_gets_helpers_of_its_own(folder):
    """It forks straight after a step, while the parent's helpers are still awake."""
    program = """
llm = tiny.engine(sys.argv[1], enable_prefix_caching=False)
torch.ones(2**20).sum()  # PyTorch's threads have run, so a child that used them would hang
expected = run(llm)
is_child = os.fork() == 0
if not is_child:
    print(os.wait()[1])
print(run(llm) == expected, threading.active_count(), flush=True)
llm.close()
os._exit(0)  # after set_num_threads, PyTorch's own clean-up crashes in a child
"""
    done = tiny.python("-c", START + program, folder, timeout=100)
    assert done.stdout.splitlines() == ["True 3", "0", "True 3"]


@pytest.mark.slow
def test_nothing_is_left_of_numbas_threads_or_of_ours(folder):
    program = """
import multiprocessing, numba, pytest
with tiny.engine(sys.argv[1]) as llm:
    run(llm)
multiprocessing.set_start_method("spawn")  # raises if anything has chosen one already
with pytest.raises(ValueError, match="not initialized"):
    numba.threading_layer()
print([thread.name for thread in threading.enumerate()])
"""
    assert tiny.python("-c", START + program, folder).stdout == "['MainThread']\n"
