"""What is particular to the numba back end: packing, compiling, its cache, threads and forks."""

import os
import shutil
import signal
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch

from nanoserve.kernels import reference
from nanoserve.kernels.cpu import compiler, matmul, numba_backend, simd
from tests import tiny
from tests.kernels.backends import on_tensors
from tests.kernels.test_attention import MIXED, paged_case

pytestmark = pytest.mark.skipif(tiny.DEVICE != "cpu", reason="these run on a machine without a GPU")
VALUE_TESTS = [
    f"tests/kernels/test_{name}.py" for name in ("attention", "layers", "products", "sampling")
]
START = """
import os, sys, threading, torch
from tests import tiny
def run(llm):
    return tiny.tokens(llm, [tiny.prompt(5 + 9 * i, i) for i in range(6)], tiny.greedy(30))
"""


def test_it_is_the_default_where_it_can_run(folder):
    assert tiny.engine(folder).engine.config.backend == "numba"
    assert tiny.engine(folder, dtype="bfloat16").engine.config.backend == "torch"
    with pytest.raises(ValueError, match="numba.*float32.*not in float16.*auto"):
        tiny.engine(folder, backend="numba", dtype="float16")


@pytest.mark.skipif(not simd.CAN_WIDEN_FP16, reason="this CPU cannot read fp16")
def test_weights_are_halved_only_while_fp16_holds_them():
    exact = torch.randn(64, 40).bfloat16().float()
    assert matmul.pack(exact).nbytes == exact.nbytes // 2
    x = torch.randn(3, 40)
    for weight in exact + 1e-5, exact.index_fill(0, torch.tensor(3), 1e5), exact / 0 * 0:
        packed = matmul.pack(weight.clone())
        assert packed.nbytes == weight.nbytes
        y = torch.from_numpy(matmul.linear(x.numpy(), packed))
        torch.testing.assert_close(y, x @ weight.T, atol=1e-5, rtol=1e-4, equal_nan=True)


def test_extreme_values_stay_what_they_are():
    gate = torch.tensor([-1e30, -200, -87.5, -20, 0, 20, 200, 1e30, torch.inf, torch.nan])
    gate_up = torch.cat([gate, torch.ones_like(gate)])[None]
    actual = on_tensors("numba").silu_and_mul(gate_up)
    torch.testing.assert_close(actual, reference.silu_and_mul(gate_up), equal_nan=True)


def test_a_nan_key_is_not_hidden():
    kernels = on_tensors("numba")
    (query, keys, values, plan), _ = paged_case(kernels, [(1, 70)], torch.float32)
    keys[plan.block_table[0, 2], 5, :, 3] = torch.nan
    assert kernels.paged_attention(query, keys, values, plan).isnan().all()


def test_an_argument_that_a_lab_adds_goes_to_the_reference(monkeypatch):
    monkeypatch.setattr(reference, "sample", lambda *args, extra: extra)
    settings = [torch.zeros(1)] * 5
    assert numba_backend.sample(torch.eye(3)[1:2], *settings, extra=None).tolist() == [1]
    assert numba_backend.sample(torch.eye(3)[1:2], *settings, extra="used") == "used"

    plan_attention = reference.plan_attention
    monkeypatch.setattr(reference, "plan_attention", lambda *args: plan_attention(*args[:7]))
    kernels = on_tensors("numba")
    with_window = SimpleNamespace(**vars(kernels))
    with_window.plan_attention = lambda *args: kernels.plan_attention(*args, 24)
    arguments, expected = paged_case(with_window, MIXED, torch.float32)
    assert isinstance(arguments[-1][0], reference.Sequence)
    torch.testing.assert_close(kernels.paged_attention(*arguments), expected.float())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_torchs_default_dtype_makes_no_difference(folder, solo, dtype):
    expected = solo([5, 6], tiny.greedy(4))
    torch.set_default_dtype(dtype)
    try:
        assert tiny.tokens(tiny.engine(folder), [5, 6], tiny.greedy(4)) == [expected]
    finally:
        torch.set_default_dtype(torch.float32)


def test_ctrl_c_while_the_last_weight_is_packed(folder, solo, monkeypatch):
    llm, weights = tiny.engine(folder), dict(tiny.reference(folder).named_parameters())
    last = {"model.embed_tokens.weight": weights.pop("model.embed_tokens.weight")}
    llm.reload_weights(weights)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(numba_backend, "pack", lambda weight: signal.raise_signal(signal.SIGINT))
        llm.reload_weights(last)
    assert tiny.tokens(llm, [5, 6], tiny.greedy(4)) == [solo([5, 6], tiny.greedy(4))]


def test_a_full_disk_only_costs_the_cache(monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    def double(x):
        return 2 * x

    monkeypatch.setattr(numba.core.caching.IndexDataCacheFile, "save", full)
    assert compiler.kernel("(i8,)")(double)(4) == 8


def test_a_step_cannot_compile():
    with pytest.raises(TypeError, match="No matching definition"):
        numba_backend.silu_and_mul(np.zeros((1, 4), np.float64))


def test_it_follows_torchs_thread_count(folder):
    llm, before = tiny.engine(folder), torch.get_num_threads()
    results = []
    try:
        for count in 64, 1, 2:
            torch.set_num_threads(count)
            llm.reset_prefix_cache()
            results.append(tiny.tokens(llm, [tiny.prompt(40)], tiny.greedy()))
            assert torch.get_num_threads() == count
            if count > 1:
                assert numba.get_num_threads() == min(count, numba.config.NUMBA_NUM_THREADS)
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_two_engines_in_two_threads(folder, layer):
    program = """
torch.set_num_threads(2)
engines, results = [tiny.engine(sys.argv[1]) for _ in range(2)], []
threads = [threading.Thread(target=lambda e=e: results.append(run(e))) for e in engines]
[thread.start() for thread in threads], [thread.join() for thread in threads]
import multiprocessing, numba
multiprocessing.set_start_method("spawn")  # raises if anything has chosen one already
print(results == [run(engines[0])] * 2, torch.get_num_threads(), numba.threading_layer())
"""
    env = tiny.environment(NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="3")
    equal, torch_threads, used = tiny.python("-c", START + program, folder, env=env).stdout.split()
    assert (equal, torch_threads) == ("True", "2") and layer in (used, "default")


@tiny.needs_linux
def test_a_child_that_is_forked_from_an_idle_engine_can_use_it(folder):
    program = """
llm = tiny.engine(sys.argv[1], enable_prefix_caching=False)
expected = run(llm)
if os.fork() == 0:
    torch.set_num_threads(1)  # PyTorch's own threads do not survive a fork either
    os._exit(int(run(llm) != expected))
print(os.wait()[1], run(llm) == expected)
"""
    assert tiny.python("-c", START + program, folder, timeout=100).stdout.split() == ["0", "True"]


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="the next test runs this one")
def test_bounds_are_checked():
    packed = matmul.pack(torch.ones(4, 8))
    with pytest.raises(IndexError):
        matmul.linear(np.ones((1, 9), np.float32), packed)


def test_the_value_tests_pass_with_bounds_checks_on():
    """On one thread, since Numba may lose an error on another. An x86 plays one without AVX-512."""
    env = tiny.environment(NUMBA_BOUNDSCHECK="1", OMP_NUM_THREADS="1")
    if simd.LANES > 16:
        env |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    tests = [*VALUE_TESTS, f"{__file__}::test_bounds_are_checked"]
    done = tiny.python("-m", "pytest", "-q", "-k", "numba", *tests, env=env, cwd=tiny.ROOT)
    assert " passed" in done.stdout and "the next test runs this one" not in done.stdout


@tiny.needs_linux
def test_the_cache_works_from_a_read_only_install(tmp_path):
    """A file where a folder should be stops even root from writing."""
    shutil.copytree(tiny.ROOT / "nanoserve", package := tmp_path / "site/nanoserve")
    shutil.rmtree(package / "kernels/cpu/__pycache__", ignore_errors=True)
    (package / "kernels/cpu/__pycache__").touch()
    program = """
from nanoserve.kernels.cpu.compiler import notice_if_compiling
with notice_if_compiling():
    import nanoserve.kernels.cpu.sampling
"""

    def notices(home):
        env = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
        env |= {"PYTHONPATH": str(package.parent), "XDG_CACHE_HOME": str(home)}
        return tiny.python("-c", program, env=env, cwd=tmp_path).stderr.splitlines()

    assert notices(tmp_path / "cache") == [compiler.NOTICE]
    assert notices(tmp_path / "cache") == []
    with open(package / "kernels/cpu/exp.py", "a") as imported_by_a_kernel:
        imported_by_a_kernel.write("# changed\n")
    assert notices(tmp_path / "cache") == [compiler.NOTICE]
    assert notices(package / "__init__.py") == [compiler.NOTICE]  # nowhere to write at all
