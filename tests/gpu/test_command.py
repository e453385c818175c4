"""The GPU command itself: it never passes without a GPU, and it saves its results as it goes."""

import json

import pytest

from tests import tiny

pytestmark = pytest.mark.slow
COMMAND = "-m", "pytest", "-m", "gpu", "tests/benchmarks", "tests/kernels"


def test_without_a_gpu_it_fails_and_says_why():
    env = tiny.environment(CUDA_VISIBLE_DEVICES="")
    done = tiny.python(*COMMAND, env=env, cwd=tiny.ROOT, check=False)
    assert done.returncode != 0 and "needs a working GPU, and" in done.stderr


def test_results_are_saved_in_order_of_value(tmp_path):
    chosen = "(test_activation and reference) or (test_silu_and_mul and torch and fp32)"
    path = tmp_path / "results.jsonl"
    tiny.python(*COMMAND, "--toy", "-k", chosen, "--gpu-results", path, cwd=tiny.ROOT)
    *values, speed = map(json.loads, path.read_text().splitlines())
    assert [result["outcome"] for result in values] == ["passed"] * 2
    assert "test_activation" in speed["test"] and speed["fastest"] > 0 and speed["GB/s"] > 0
