"""Which of the step API's requests `Engine.step` has yet to report on.

Steps are also run by `generate` and `stream`, perhaps in another thread. Whatever those steps do
for a request from `add_request` waits here until its owner calls `step`.
"""

from nanoserve.engine.completion import ParentRequest
from nanoserve.options.outputs import RequestOutput


class Outbox:
    def __init__(self) -> None:
        self.open: dict[str, ParentRequest] = {}  # until aborted, or reported as finished
        self._updated: dict[str, ParentRequest] = {}  # since the last `collect`

    def watch(self, parent: ParentRequest) -> None:
        # The unreported abort of an earlier request with this id would pass for this one's.
        self._updated.pop(parent.request_id, None)
        for completion in parent.completions:
            completion.reported_as = parent.request_id
        self.open[parent.request_id] = parent  # last, or Ctrl-C could leave it open for ever

    def mark_updated(self, request_id: str) -> None:
        if request_id in self.open:  # an observer may have aborted it in mid-step
            self._updated[request_id] = self.open[request_id]

    def mark_aborted(self, request_id: str) -> None:
        self._updated[request_id] = self.open.pop(request_id)

    def collect(self) -> list[RequestOutput]:
        outputs = [parent.output() for parent in self._updated.values()]
        for output in outputs:
            if output.finished:
                self.open.pop(output.request_id, None)
        self._updated = {}
        return outputs
