"""`--benchmark-save` and then `--benchmark-compare`, on benchmarks whose times are made up."""

import json

import pytest

from tests import tiny

pytestmark = pytest.mark.slow
BENCHMARKS = """
import json, os, pytest

SECONDS = json.loads(os.environ["SECONDS_BY_ARM"])

@pytest.mark.parametrize("arm", SECONDS)
def test_it(benchmark, arm):
    benchmark.group = "all in one group"
    benchmark.pedantic(lambda: None)
    benchmark.stats.stats.data[:] = [SECONDS[arm]]
"""
WARNING = "machine_info is different"


def run(folder, seconds_by_arm, *flags):
    env = tiny.environment(SECONDS_BY_ARM=json.dumps(seconds_by_arm))
    plugins = "-p", "tests.conftest", "-p", "tests.benchmarks.conftest"
    done = tiny.python("-m", "pytest", *plugins, *flags, env=env, cwd=folder, check=False)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    (folder / "test_made_up.py").write_text(BENCHMARKS)
    status, output = run(folder, {"fast": 0.01, "slow": 0.4}, "--benchmark-save", "before")
    assert status == 0, output
    assert "before and now" not in output
    return folder


def test_each_arm_is_compared_with_its_own_before(saved):
    status, output = run(saved, {"fast": 0.03, "slow": 0.2, "new": 0.1}, "--benchmark-compare")
    assert status == 0, output
    assert WARNING not in output
    tables, summary = output.split("before and now")
    assert [line.split() for line in summary.splitlines()[2:5]] == [
        ["10.000", "30.000", "3.00", "test_it[fast]"],
        ["400.000", "200.000", "0.50", "test_it[slow]"],
        ["not", "saved", "100.000", "test_it[new]"],
    ]
    assert "(2.00)" in tables  # the slow arm's two times
    assert "(40.00)" not in tables  # the slow arm against the fast one


def test_another_model_and_a_regression_are_still_reported(saved):
    flags = "--benchmark-compare", "--model", "another", "--benchmark-compare-fail", "min:50%"
    status, output = run(saved, {"fast": 0.03}, *flags)
    assert WARNING in output
    assert status != 0
    assert "Performance has regressed" in output
