"""One run, from the arguments to its page. Importing this imports the engine."""

import sys
from argparse import Namespace

from nanoserve import LLM
from nanoserve.cli.results import harmless
from nanoserve.interrupts import deferred_interrupt
from nanoserve.refusals import BadInput
from steps import contents, page, plan, play
from steps.recording import Recording


class Run:
    def __init__(self, own: Namespace, others: list[str]) -> None:
        """Starts the engine, and makes the requests."""
        self.own = own
        try:
            self.plan = plan.read(own, others)
            self.llm = LLM(**self.plan.engine_options)
            self.arrivals = plan.make_requests(self.plan, self.llm)
        except BadInput as error:
            raise page.NoPage(harmless(" ".join(str(error).split()))) from None
        self.recording = Recording(self.llm)

    def play_and_write(self) -> int:
        """Returns the exit status."""
        recording = self.recording
        with self.llm:
            play.play(self.llm, self.arrivals, recording, self.own.step_timeout)
            if recording.failure:
                print(harmless(recording.failure.traceback), file=sys.stderr)
            with deferred_interrupt():  # a second Ctrl-C must not lose what the first has saved
                self._write()
            print(harmless(contents.summary(recording)))
        return recording.failure.status if recording.failure else 0

    def _write(self) -> None:
        try:
            page.write(self.own.out, contents.as_data(self.plan.title, self.recording))
        except page.NoPage:
            raise
        except Exception as error:  # a changed engine may have left anything in its requests
            page.write_traceback(self.own.out, "The run could not be drawn", error)
            raise
