"""Stops a run that would never end.

A run is finite if no request outgrows its limit, and a new token always comes before long. Steps
without one are fine, as in a long prefill, so long as each moves its requests forward.
"""

from collections import Counter

from nanoserve.scheduler.request import Request
from steps.plan import Arrival
from steps.recording import Step, Work

MOST_SETBACKS = 20  # with no new token in between


class NoProgress(Exception):
    """The run is getting no nearer to its end."""


class Progress:
    def __init__(self) -> None:
        # By request id.
        self.requests: dict[int, Request] = {}
        self.limits: dict[int, int] = {}  # as on arrival, whatever becomes of `max_length`
        self.longest: dict[int, int] = {}  # a token that is dropped and made again is not new
        self.last_starts: dict[int, int] = {}

        self.setbacks: Counter[str] = Counter()  # since the last new token, by their description

    def note_arrival(self, arrival: Arrival) -> None:
        for completion in arrival.parent.completions:
            request = completion.request
            self.requests[request.id] = request
            self.limits[request.id] = request.max_length
            self.longest[request.id] = len(request.token_ids)

    def check(self, step: Step) -> None:
        self._count_setbacks([work for work in step.work if work.count > 0])
        for work in step.work:
            self._check_length(work.id)
        for what, count in self.setbacks.items():
            if count >= MOST_SETBACKS:
                raise NoProgress(f"In {count} steps {what}, with no new token in between.")

    def _count_setbacks(self, working: list[Work]) -> None:
        if not working:
            self.setbacks["nothing was computed"] += 1
        for work in working:
            if work.start >= work.known:
                self.setbacks[f"r{work.id} started beyond its last token"] += 1
            elif work.start <= self.last_starts.get(work.id, -1):
                self.setbacks[f"r{work.id} started no further on than the time before"] += 1
            self.last_starts[work.id] = work.start

    def _check_length(self, request_id: int) -> None:
        length = len(self.requests[request_id].token_ids)
        limit = self.limits[request_id]
        if length > limit:
            raise NoProgress(f"r{request_id} has {length} tokens, and had to end at {limit}.")
        if length > self.longest[request_id]:
            self.longest[request_id] = length
            self.setbacks.clear()
