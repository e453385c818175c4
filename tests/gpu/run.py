"""One run of the GPU command: group after group, with each result passed on to pytest."""

import json
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from tests.gpu.diagnosis import diagnose
from tests.gpu.groups import GROUPS, MINUTES, PART_GROUPS, WHOLE_ENGINE, group_of
from tests.gpu.process import GRACE, GroupProcess

NOT_RUN = "not run"


class Tally(NamedTuple):
    outcomes: Counter  # how many tests passed, failed, were skipped or were not run
    ended: float  # seconds since the command began

    @property
    def has_passed(self):
        return set(self.outcomes) == {"passed"}

    def __str__(self):
        return ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.items())


class NoAnswer(Exception):
    """A part of the engine could not be tried."""


class Run:
    def __init__(self, session, minutes):
        self.session = session
        self.config = session.config
        self.minutes = minutes
        self.began = time.monotonic()
        self.path = Path(self.config.getoption("--gpu-results"))
        self.items = defaultdict(list)  # by group
        self.results = {}  # by test, as they are in that file
        self.tallies = {}  # by group
        self.verdict = "The whole engine's values were not checked."

    def elapsed(self):
        return time.monotonic() - self.began

    def seconds_left(self):
        return 60 * self.minutes - self.elapsed() - GRACE

    def say(self, text):
        minutes, seconds = divmod(round(self.elapsed()), 60)
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        terminal.write_line(f"[{minutes}:{seconds:02}] {text}")
        terminal.flush()

    def run(self):
        for item in self.session.items:
            self.items[group_of(item.nodeid)].append(item)
        if not self.items:
            return
        try:
            self.path.write_text("", encoding="utf-8")
        except OSError as error:
            raise pytest.UsageError(f"Choose another --gpu-results. {error}") from None
        groups = [group for group in GROUPS if group in self.items]
        if WHOLE_ENGINE in groups:  # which decides whether its parts are tried
            groups = [group for group in groups if group not in PART_GROUPS.values()]
        for group in groups:
            self.run_group(group)
            if group == WHOLE_ENGINE:
                self.give_the_verdict()
            if self.session.shouldfail:  # as -x asks
                raise self.session.Failed(self.session.shouldfail)
        if self.seconds_left() <= 0 and any(t.outcomes[NOT_RUN] for t in self.tallies.values()):
            self.session.shouldfail = "The time ran out. Raise --gpu-minutes."
            raise self.session.Failed(self.session.shouldfail)

    def give_the_verdict(self):
        tally = self.tallies[WHOLE_ENGINE]
        if tally.has_passed:
            self.verdict = "The whole engine, with graphs, gives the reference's values."
        elif tally.outcomes["failed"]:
            self.verdict = "THE WHOLE ENGINE FAILS, so its speeds may mean nothing."
            self.say(self.verdict)
            with suppress(NoAnswer):
                self.verdict += f" {diagnose(self.part_passes)}"
        self.say(self.verdict)

    def part_passes(self, part):
        group = PART_GROUPS[part]
        if group not in self.items:  # -k has left it out
            raise NoAnswer
        tally = self.run_group(group)
        if not tally.has_passed and not tally.outcomes["failed"]:
            raise NoAnswer
        return tally.has_passed

    def run_group(self, group):
        items = self.items[group]
        if self.seconds_left() > 0:
            self.run_process(items, own_limit=group.limit * max(1, self.minutes / MINUTES))
        for item in items:
            if item.nodeid not in self.results:
                self.record({"test": item.nodeid, "outcome": NOT_RUN, "seconds": 0})
        outcomes = Counter(self.results[item.nodeid]["outcome"] for item in items)
        self.tallies[group] = Tally(outcomes, ended=self.elapsed())
        self.say(f"{group.name}: {self.tallies[group]}")
        return self.tallies[group]

    def run_process(self, items, own_limit):
        limit = min(own_limit, self.seconds_left())
        by_id = {item.nodeid: item for item in items}
        running = items[0]  # which takes the blame if the process does not get as far as a test
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            closing(GroupProcess(self.config, list(by_id), limit, Path(folder))) as process,
        ):
            for event in process.events():
                if "started" in event:
                    running = by_id[event["started"]]
                    running.ihook.pytest_runtest_logstart(
                        nodeid=running.nodeid, location=running.location
                    )
                    continue
                report = self.config.hook.pytest_report_from_serializable(
                    config=self.config, data=event["report"]
                )
                self.take(report, event.get("benchmark"))
                if report.when == "teardown":
                    running = None
            was_hurried = limit < own_limit and process.is_late()  # which is no test's fault
            if running is not None and not was_hurried:
                cause = f"The group's process {process.how_it_ended()}."
                self.take(failure_of(running, f"{process.last_output()}\n{cause}"))

    def take(self, report, benchmark=None):
        if report.skipped and isinstance(report.longrepr, list):  # JSON has no tuples
            report.longrepr = tuple(report.longrepr)
        self.config.hook.pytest_runtest_logreport(report=report)
        if report.passed and report.when != "call":
            return
        result = {"test": report.nodeid, "outcome": report.outcome, "seconds": report.duration}
        if report.failed:
            result["error"] = report.longreprtext[-3000:]
            result["cause"] = cause_of(report)
        if benchmark is not None:
            result |= {"group": benchmark["group"], "fastest": benchmark["stats"]["min"]}
            result |= benchmark["extra_info"]
            hand_to_pytest_benchmark(self.config, benchmark)
        self.record(result)

    def record(self, result):
        earlier = self.results.get(result["test"])
        if earlier is None or earlier["outcome"] != "failed":  # the first failure is the cause
            self.results[result["test"]] = result
        with open(self.path, "a", encoding="utf-8") as file:
            print(json.dumps(result), file=file)


def failure_of(item, text):
    return pytest.TestReport(
        item.nodeid, item.location, keywords={}, outcome="failed", longrepr=text, when="call"
    )


def cause_of(report):
    """One line: an exception's first, or else the report's last."""
    if hasattr(report.longrepr, "reprcrash"):
        return report.longrepr.reprcrash.message.splitlines()[0]
    return report.longreprtext.splitlines()[-1]


def hand_to_pytest_benchmark(config, saved):
    """As though it had run here, so that its tables, saving and comparing all work."""
    from pytest_benchmark.stats import Metadata

    fixture = SimpleNamespace(**saved, cprofile_stats=None, has_error=False)
    entry = Metadata(fixture, saved["stats"]["iterations"], saved["options"])
    entry.stats.data = saved["stats"]["data"]
    config._benchmarksession.benchmarks.append(entry)
