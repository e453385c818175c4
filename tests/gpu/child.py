"""A pytest plug-in for the process that runs one group. It tells the command of each step at once.

The two share a folder. JOB there says what to run, and EVENTS gains a line of JSON for each step.
"""

import faulthandler
import json
import time
from pathlib import Path

import pytest
import torch

JOB, EVENTS, LOG = "job.json", "events.jsonl", "log.txt"


def pytest_addoption(parser):
    parser.addoption("--gpu-job", type=Path, help="the folder that is shared with the GPU command")


def pytest_configure(config):
    config.pluginmanager.register(Child(config.getoption("--gpu-job")))


class Child:
    def __init__(self, folder):
        self.job = json.loads((folder / JOB).read_text(encoding="utf-8"))
        self.events = open(folder / EVENTS, "a", encoding="utf-8")  # noqa: SIM115, until the end
        self.log = open(folder / LOG, "a", encoding="utf-8")  # noqa: SIM115

    def send(self, **event):
        print(json.dumps(event, default=str), file=self.events, flush=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[test] for test in self.job["tests"]]

    def pytest_runtest_logstart(self, nodeid):
        # At the limit, show where the test hangs, and exit. pytest disarms this at each failure.
        seconds_left = max(0.01, self.job["deadline"] - time.time())
        faulthandler.dump_traceback_later(seconds_left, exit=True, file=self.log)
        self.send(started=nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        config = item.config
        event = {"report": config.hook.pytest_report_to_serializable(config=config, report=report)}
        benchmark = (item.funcargs or {}).get("benchmark")
        if report.when == "call" and report.passed and benchmark and benchmark.stats:
            event["benchmark"] = benchmark.stats.as_dict()
        self.send(**event)
        if report.failed and is_spoilt():
            item.session.shouldstop = "CUDA cannot go on in this process"
        return report


def is_spoilt():
    """After an illegal access, every call to CUDA fails, and would be blamed on the next test."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
