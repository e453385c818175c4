"""A plug-in that plants the faults which the variable PLANTED lists, for test_command.py.

The GPU command loads it, and so does each group's process.
"""

import ctypes
import os
import signal

import pytest

FAULTS = os.environ["PLANTED"].split(",")
SHORT_LIMIT = 20  # seconds: enough to start a process on a busy machine


def crash(*arguments):
    ctypes.string_at(0)


def hang():
    """In C, with the GIL held, so that no signal handler or thread of Python's could end it."""
    ctypes.PyDLL(None).sleep(600)


def pytest_sessionstart():
    from tests.gpu.groups import group_of

    if "a hang" in FAULTS:
        group_of("tests/kernels/test_layers.py").limit = SHORT_LIMIT
    if "a slow first start" in FAULTS:
        from tests.gpu.run import Run

        run_process = Run.run_process

        def with_no_time_at_first(run, group):
            limit, group.limit = group.limit, group.limit if run.tallies else 0.01
            run_process(run, group)
            group.limit = limit

        Run.run_process = with_no_time_at_first


@pytest.fixture(autouse=True)
def faults(request, monkeypatch):
    from nanoserve.kernels import triton_backend
    from nanoserve.runner.cuda_graphs import DecodeGraphs

    if "a crash" in FAULTS and request.node.name == "test_any_block_size[torch-5]":
        import transformers.modeling_utils  # noqa: F401, for its long list of extension modules

        crash()
    if "a hang" in FAULTS and request.node.name == "test_silu_and_mul[torch-fp32-1537]":
        hang()
    if "the command is ended" in FAULTS and request.node.name == "test_any_block_size[torch-5]":
        os.kill(os.getppid(), signal.SIGTERM)
        hang()
    if "a crash in the norm" in FAULTS:
        monkeypatch.setattr(triton_backend, "add_rms_norm", crash)
    if "a graph that misses its inputs" in FAULTS:
        replay = DecodeGraphs.replay

        def with_old_tokens(graphs, batch):
            batch.token_ids.zero_()
            return replay(graphs, batch)

        monkeypatch.setattr(DecodeGraphs, "replay", with_old_tokens)
