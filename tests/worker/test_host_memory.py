"""A CPU's cache fits the machine or the container, and `reset_prefix_cache` gives it back."""

import os
import weakref
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from nanoserve import control_groups
from nanoserve.worker import host_memory, memory, sleep
from tests import tiny
from tests.engine.ctrl_c import interrupt_at

MIB, GIB = 2**20, 2**30
FULL_SIZE = int(0.9 * 4 * GIB)
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
PROMPT, GREEDY = tiny.prompt(40), tiny.greedy(3)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out a Linux on which this process holds 224 MiB. A file that is None is missing."""

    def lay_out(files, installed=64 * GIB):
        usual = {
            "proc/self/status": f"VmHWM:\t999999 kB\nVmRSS:\t  {224 * 1024} kB\n",
            "proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {installed // 1024} kB\n",
        }
        for name, content in (usual | files).items():
            if content is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{content}\n")
        sizes = {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": installed // 4096}
        monkeypatch.setattr(
            host_memory, "os", SimpleNamespace(sysconf=sizes.get, environ=os.environ)
        )
        monkeypatch.setattr(host_memory, "sys", SimpleNamespace(platform="linux"))
        monkeypatch.setattr(control_groups, "ROOT", tmp_path)

    return lay_out


def room():
    return memory.available(torch.device("cpu"), share=0.9, used=124 * MIB)


@pytest.mark.parametrize(
    "files",
    [
        {f"{V2}/memory.max": GIB},
        {"proc/self/cgroup": "0::/", f"{V2}/memory.max": GIB},
        {"proc/self/cgroup": "0::/a/b", f"{V2}/a/b/memory.max": GIB, f"{V2}/a/memory.max": "max"},
        {"proc/self/cgroup": "0::/a/b", f"{V2}/a/b/memory.max": 8 * GIB, f"{V2}/a/memory.max": GIB},
        {"proc/self/cgroup": "4:memory:/docker/1f\n0::/", f"{V1}/memory.limit_in_bytes": GIB},
        {"proc/self/cgroup": "5:cpu:/\n4:memory:/a:b/c", f"{V1}/a:b/memory.limit_in_bytes": GIB},
        {"proc/meminfo": f"MemAvailable: {800 * 1024} kB"},
    ],
)
def test_the_cache_gets_three_quarters_of_the_800_mib_that_are_left(machine, files):
    machine(files)
    assert room() == 600 * MIB


@pytest.mark.parametrize(
    "files",
    [
        {},
        {f"{V2}/memory.max": "max"},
        {f"{V2}/memory.max": 6 * GIB},
        {f"{V1}/memory.limit_in_bytes": 9223372036854771712},
        {"proc/self/cgroup": "0::/ours", f"{V2}/theirs/memory.max": GIB},
    ],
)
def test_enough_memory_gives_the_full_size(machine, files):
    machine(files)
    assert room() == FULL_SIZE


def test_macos_has_no_proc_so_the_weights_stand_for_what_is_held(machine):
    machine({"proc/self/status": None, "proc/meminfo": None}, installed=GIB)
    assert room() == 675 * MIB


def test_windows_gets_the_full_size(machine, monkeypatch):
    machine({})
    monkeypatch.setattr(host_memory, "os", SimpleNamespace())
    monkeypatch.setattr(host_memory, "sys", SimpleNamespace(platform="win32"))
    assert room() == FULL_SIZE


@pytest.mark.parametrize("world_size, local_world_size", [(2, None), (8, "2")])
def test_the_ranks_on_a_machine_share_it(machine, monkeypatch, world_size, local_world_size):
    machine({f"{V2}/memory.max": 2 * GIB})
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: world_size)
    if local_world_size:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", local_world_size)
    assert room() == 600 * MIB


def test_an_engine_in_a_container(machine, folder):
    machine({f"{V2}/memory.max": GIB})
    with tiny.engine(folder) as llm:
        cache_bytes = llm.stats().total_blocks * llm.engine.worker.runner.block_bytes
    assert 590 * MIB < cache_bytes < 600 * MIB
    machine({f"{V2}/memory.max": 200 * MIB})
    with pytest.raises(ValueError, match="(?s)holds too little.*free some memory"):
        tiny.engine(folder)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_reset_frees_the_cache_and_a_running_request_goes_on(folder, solo, backend):
    llm = tiny.engine(folder, backend=backend)
    llm.engine.add_request("a", PROMPT, GREEDY)
    llm.engine.step()
    cache = weakref.ref(llm.engine.worker.runner.cache[0][0].untyped_storage())
    llm.reset_prefix_cache()
    assert cache() is None and not llm.is_sleeping()
    assert tiny.drain(llm)["a"].outputs[0].token_ids == solo(PROMPT, GREEDY)


@pytest.mark.parametrize("awake", [[], ["weights"], ["kv_cache"]])
def test_a_reset_wakes_nothing(folder, solo, awake):
    llm = tiny.engine(folder)
    llm.sleep(), llm.wake_up(awake), llm.reset_prefix_cache()
    with pytest.raises(RuntimeError, match="wake_up"):
        llm.generate(PROMPT, use_tqdm=False)
    assert not llm.engine.worker.runner.cache
    llm.wake_up()
    assert tiny.tokens(llm, PROMPT, GREEDY) == [solo(PROMPT, GREEDY)]


def test_a_gpu_keeps_its_cache_and_its_graphs():
    runner = SimpleNamespace(drop_cache=lambda: pytest.fail("the graphs were dropped"))
    sleep.release_cache(SimpleNamespace(device=torch.device("cuda"), runner=runner))


def test_ctrl_c_at_any_line_of_a_reset(folder, solo):
    llm, expected = tiny.engine(folder), [solo(PROMPT, GREEDY)]
    for target in count():
        with interrupt_at(target) as raised:
            llm.reset_prefix_cache()
        assert tiny.tokens(llm, PROMPT, GREEDY) == expected
        if not raised:
            break
    assert target > 30
