"""Takes in what a group's process reports: for pytest, for the file, and for the summary."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

NOT_RUN = "not run"


class Results:
    def __init__(self, config):
        self.config = config
        self.path = Path(config.getoption("--gpu-results"))
        self.by_test = {}  # as they are in that file

    def start_the_files(self):
        """A path that is wrong has to show now, and not when the time has been spent."""
        try:
            if saved := self.config.getoption("--benchmark-json", default=None):
                Path(saved).open("ab").close()
            self.path.write_text("", encoding="utf-8")
        except OSError as error:
            raise pytest.UsageError(f"Choose another file for the results. {error}") from None

    def take_event(self, event):
        """Returns the report that was in it."""
        hook = self.config.hook
        report = hook.pytest_report_from_serializable(config=self.config, data=event["report"])
        if report.skipped and isinstance(report.longrepr, list):  # JSON has no tuples
            report.longrepr = tuple(report.longrepr)
        figures = {}
        if benchmark := event.get("benchmark"):
            figures = {"group": benchmark["group"], "fastest": benchmark["stats"]["min"]}
            figures |= benchmark["extra_info"]
            hand_to_pytest_benchmark(self.config, benchmark)
        self.take_report(report, figures)
        return report

    def take_an_early_end(self, item, process):
        """The process crashed or was stopped, and `item` was running."""
        text = f"{process.last_output()}\nThe group's process {process.how_it_ended()}."
        report = pytest.TestReport(
            item.nodeid, item.location, keywords={}, outcome="failed", longrepr=text, when="call"
        )
        self.take_report(report, {"timed out": process.is_late()})

    def take_report(self, report, more):
        self.config.hook.pytest_runtest_logreport(report=report)
        if report.passed and report.when != "call":
            return
        result = {"test": report.nodeid, "outcome": report.outcome, "seconds": report.duration}
        if report.failed:
            result["error"] = report.longreprtext[-3000:]
            result["cause"] = cause_of(report)
        self.record(result | more)

    def record(self, result):
        earlier = self.by_test.get(result["test"])
        if earlier is None or earlier["outcome"] != "failed":  # the first failure is the cause
            self.by_test[result["test"]] = result
        with open(self.path, "a", encoding="utf-8") as file:
            print(json.dumps(result), file=file)

    def outcome_of(self, item):
        if item.nodeid not in self.by_test:
            self.record({"test": item.nodeid, "outcome": NOT_RUN, "seconds": 0})
        return self.by_test[item.nodeid]["outcome"]

    def any_timed_out(self):
        return any(result.get("timed out") for result in self.by_test.values())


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
