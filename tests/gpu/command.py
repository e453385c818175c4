"""A pytest plug-in for the one GPU command, `pytest -m gpu`, which docs/gpu.md describes.

Time on a GPU is short, and a run may be cut off. So the most valuable tests go first, and each
result is written down as soon as it is known. This file only takes the command over from pytest.
"""

import signal

import pytest
import torch

from tests import tiny
from tests.gpu import summary
from tests.gpu.groups import GROUPS, MINUTES, group_of
from tests.gpu.run import Run

RUN = pytest.StashKey[Run]()


def pytest_addoption(parser):
    add = parser.addoption
    add(
        "--gpu-results", default="gpu-results.jsonl", help="where -m gpu writes each result at once"
    )
    add("--gpu-short", action="store_true", help="only the whole engine and the main speeds")
    add("--gpu-minutes", type=float, help="the time for -m gpu; each group's limit grows with it")


def is_the_command(config):
    return config.getoption("markexpr") == "gpu"


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    config = session.config
    if not is_the_command(config):
        return
    if not torch.cuda.is_available() and not config.getoption("--toy"):
        why = why_there_is_no_gpu()
        raise pytest.UsageError(f"-m gpu needs a working GPU, and {why}. --toy runs on the CPU.")
    if config.getoption("numprocesses", default=None):
        raise pytest.UsageError("-m gpu needs the GPU for one test at a time. Leave -n out.")
    minutes = config.getoption("--gpu-minutes")
    if minutes is None:
        minutes = MINUTES if tiny.is_a_large_gpu() else 4 * MINUTES
    if not 0 < minutes <= 24 * 60:
        raise pytest.UsageError(f"--gpu-minutes must be above 0 and at most 1440, not {minutes}.")
    config.stash[RUN] = Run(session, minutes)
    config.pluginmanager.register(config.stash[RUN])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # end as after Ctrl-C, with a summary


def why_there_is_no_gpu():
    if torch.version.cuda is None:
        return "this torch is built without CUDA"
    if torch.cuda.device_count():
        return f"CUDA {torch.version.cuda} does not start, so the driver may be too old"
    return "torch sees none"


def pytest_ignore_collect(collection_path, config):
    """The other files take time to import, and some need packages that this command does not."""
    if is_the_command(config) and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_collection_modifyitems(config, items):
    if not is_the_command(config):
        return
    if config.getoption("--gpu-short"):
        items[:] = [item for item in items if group_of(item.nodeid).is_short]
    items.sort(key=lambda item: GROUPS.index(group_of(item.nodeid)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    config = session.config
    if not is_the_command(config) or config.getoption("collectonly"):
        return None
    config.stash[RUN].run()
    return True


def pytest_unconfigure(config):
    """Last of all, where it is easy to find."""
    if RUN in config.stash and config.stash[RUN].tallies:
        print(summary.write(config.stash[RUN]))
