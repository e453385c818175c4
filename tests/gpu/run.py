"""One run of the GPU command: which group goes next, and for how long."""

import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tests.gpu.diagnosis import WITHOUT_GRAPHS, diagnose
from tests.gpu.groups import GROUPS, MINUTES, PART_GROUPS, WHOLE_ENGINE, group_of
from tests.gpu.process import GRACE, GroupProcess
from tests.gpu.results import NOT_RUN, Results

RIGHT = "The whole engine, with graphs, gives the reference's values."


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


def as_on_a_clock(seconds):
    return "{}:{:02}".format(*divmod(round(seconds), 60))


class Run:
    def __init__(self, session, minutes):
        self.session = session
        self.config = session.config
        self.minutes = minutes
        self.began = time.monotonic()
        self.results = Results(self.config)
        self.items = defaultdict(list)  # by group
        self.tallies = {}  # by group
        self.uncollected = []  # files
        self.verdict = "The whole engine's values were not checked."

    def elapsed(self):
        return time.monotonic() - self.began

    def seconds_left(self):
        return 60 * self.minutes - self.elapsed() - GRACE

    def say(self, text):
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        terminal.ensure_newline()
        terminal.write(f"\n[{as_on_a_clock(self.elapsed())}] {text}\n", flush=True)

    def pytest_collectreport(self, report):
        """A file that cannot be imported fails the run, but the others still get their time."""
        if report.failed:
            self.uncollected.append(report.nodeid)

    def run(self):
        for item in self.session.items:
            self.items[group_of(item.nodeid)].append(item)
        if not self.items:
            return
        self.results.start_the_files()
        groups = [group for group in GROUPS if group in self.items]
        try:
            self.run_in_order(groups)
        finally:  # after Ctrl-C too, so that the summary shows what is missing
            for group in groups:
                if group not in self.tallies and group not in PART_GROUPS.values():
                    self.count(group)
        if any(tally.outcomes[NOT_RUN] for tally in self.tallies.values()):
            advice = " The time ran out. Raise --gpu-minutes." if self.seconds_left() <= 0 else ""
            self.fail(f"Some tests were not run.{advice}")
        if WHOLE_ENGINE in groups and self.tallies[WHOLE_ENGINE].outcomes["skipped"]:
            self.fail("The whole engine was not checked.")

    def fail(self, reason):
        self.session.shouldfail = reason
        raise self.session.Failed(reason)

    def run_in_order(self, groups):
        if WHOLE_ENGINE in groups:
            self.check_the_whole_engine()
            groups = [g for g in groups if g != WHOLE_ENGINE and g not in PART_GROUPS.values()]
            if not self.verdict.startswith(RIGHT):  # then a speed is worth less than a clue
                groups.sort(key=lambda group: not group.name.startswith("values"))
        for group in groups:
            if self.session.shouldfail:  # as -x asks
                self.fail(self.session.shouldfail)
            self.run_group(group)

    def check_the_whole_engine(self):
        tally = self.run_group(WHOLE_ENGINE)
        if tally.has_passed:
            self.verdict = RIGHT
        elif tally.outcomes["failed"]:
            self.verdict = "THE WHOLE ENGINE FAILS, so its speeds may mean nothing."
            self.say(self.verdict)
            with suppress(NoAnswer):
                if self.results.any_timed_out() and self.was_only_slow():
                    self.verdict = f"{RIGHT} That took a second try, as the first ran out of time."
                else:
                    self.verdict += f" {diagnose(self.part_passes)}"
            if self.results.any_timed_out():
                self.verdict += " A test ran out of time, so it hangs or is only very slow."
        self.say(self.verdict)

    def was_only_slow(self):
        """The first process reads the libraries from the disk, and compiles the kernels."""
        if not self.part_passes(WITHOUT_GRAPHS):
            return False
        again = replace(WHOLE_ENGINE, name="the whole engine, again")
        self.items[again] = self.items[WHOLE_ENGINE]
        for item in self.items[again]:
            del self.results.by_test[item.nodeid]
        return self.passes(again)

    def part_passes(self, part):
        return self.passes(PART_GROUPS[part])

    def passes(self, group):
        if group not in self.items:  # -k has left it out
            raise NoAnswer
        tally = self.tallies.get(group) or self.run_group(group)
        if not tally.has_passed and not tally.outcomes["failed"]:
            raise NoAnswer
        return tally.has_passed

    def run_group(self, group):
        if self.seconds_left() > 0:
            self.run_process(group)
        tally = self.count(group)
        self.say(f"{group.name}: {tally}")
        return tally

    def count(self, group):
        outcomes = Counter(map(self.results.outcome_of, self.items[group]))
        self.tallies[group] = Tally(outcomes, ended=self.elapsed())
        return self.tallies[group]

    def run_process(self, group):
        own_limit = group.limit * max(1, self.minutes / MINUTES)
        limit = min(own_limit, self.seconds_left())
        items = self.items[group]
        by_id = {item.nodeid: item for item in items}
        running = items[0]  # which takes the blame if the process does not get as far as a test
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            closing(GroupProcess(self.config, group, list(by_id), limit, Path(folder))) as process,
        ):
            for event in process.events():
                if "started" in event:
                    running = by_id[event["started"]]
                    running.ihook.pytest_runtest_logstart(
                        nodeid=running.nodeid, location=running.location
                    )
                elif self.results.take_event(event).when == "teardown":
                    if running is items[-1]:  # a thread that is left over must not hold us up
                        return
                    running = None
            was_hurried = limit < own_limit and process.is_late()  # which is no test's fault
            if running is not None and not was_hurried:
                self.results.take_an_early_end(running, process)
