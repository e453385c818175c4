"""The worker's mirror of the running requests: preallocated rows that outlive the step.

Rows change only through `apply`, never from the worker's own samples, so the scheduler's Request
stays the one authority on its tokens. The rows in use are always the first len(request_ids).
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from nanoserve.loading.model_config import ModelConfig
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.worker.model_worker_batch import ModelWorkerBatch, NewRequest

# A row's numbers are one record, so that no field can be forgotten when the row moves.
ROW = np.dtype([
    ("num_tokens", "i4"), ("num_prompt_tokens", "i4"), ("num_blocks", "i4"), ("lora_slot", "i4"),
    ("seed", "u8"), ("temperature", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("top_p", "f4"),
    ("penalties", "f4", 3), ("penalised", "?"), ("biased", "?"), ("wants_logprobs", "?"),
], align=True)  # fmt: skip


class InputBatch:
    def __init__(self, num_rows: int, max_length: int, block_size: int, model: ModelConfig) -> None:
        self.block_size, self.model = block_size, model
        self.request_ids: list[int | None] = []  # by row; None is a hole, until `condense`
        self.row_of: dict[int, int] = {}
        self.rows = np.zeros(num_rows, ROW)
        self.token_ids = np.zeros((num_rows, max_length), np.int32)
        self.block_table = np.zeros((num_rows, -(-max_length // block_size)), np.int32)
        self.params: list[SamplingParams | None] = [None] * num_rows
        # One list of drafts per row, made here once and only ever refilled; the outer list never
        # shrinks. This pays only together with gc.freeze(): made before it, these lists are never
        # scanned, while the scheduler's short-lived ones die by reference count. A list kept from
        # a ModelWorkerBatch would instead live on into the collector's older generations.
        self.spec_token_ids: list[list[int]] = [[] for _ in range(num_rows)]
        self.has_drafts = False

    def apply(self, batch: ModelWorkerBatch) -> np.ndarray:
        """Bring the rows up to date. Returns the step's rows, in step order."""
        for request_id in batch.removed:
            self.remove(request_id)
        if batch.removed:
            self.condense()
        for request in batch.added:
            self.add(request)
        rows = np.array([self.row_of[request_id] for request_id in batch.request_ids], np.int64)
        lengths, counts = self.rows["num_tokens"], self.rows["num_blocks"]
        lengths[rows] += write_ragged(self.token_ids, rows, lengths[rows], batch.new_token_ids)
        for request_id, block_ids in batch.new_block_ids.items():
            row = self.row_of[request_id]
            self.block_table[row, counts[row] : counts[row] + len(block_ids)] = block_ids
            counts[row] += len(block_ids)
        if batch.draft_token_ids or self.has_drafts:  # drafts last for one step
            for request_id in self.row_of:
                self.set_drafts(request_id, batch.draft_token_ids.get(request_id, ()))
            self.has_drafts = bool(batch.draft_token_ids)
        return rows

    def add(self, request: NewRequest) -> None:
        row, p = len(self.request_ids), request.params
        self.request_ids.append(request.id)
        self.row_of[request.id], self.params[row] = row, p
        top_k = p.top_k if 0 < p.top_k < self.model.vocab_size else self.model.vocab_size
        penalties = p.repetition_penalty, p.presence_penalty, p.frequency_penalty
        self.rows[row] = (
            0, request.num_prompt_tokens, 0, request.lora_slot,
            request.seed, p.temperature, p.min_p, top_k, p.top_p, penalties,
            penalties != (1, 0, 0), bool(p.logit_bias or p.min_tokens), p.logprobs is not None,
        )  # fmt: skip

    def remove(self, request_id: int) -> None:
        row = self.row_of.pop(request_id)
        self.request_ids[row] = None
        self._vacate(row)

    def set_drafts(self, request_id: int, draft_token_ids: Sequence[int]) -> None:
        drafts = self.spec_token_ids[self.row_of[request_id]]
        # Not `self.spec_token_ids[row] = draft_token_ids`, which would drop the frozen list.
        drafts.clear()
        drafts.extend(draft_token_ids)

    def condense(self) -> None:
        """Fill each hole with the last row."""
        while None in self.request_ids:
            request_id, last = self.request_ids.pop(), len(self.request_ids)
            if request_id is not None:
                hole = self.request_ids.index(None)
                self.request_ids[hole], self.row_of[request_id] = request_id, hole
                self._move(last, hole)

    def _move(self, source: int, target: int) -> None:
        self.rows[target], self.params[target] = self.rows[source], self.params[source]
        for table, count in (self.token_ids, "num_tokens"), (self.block_table, "num_blocks"):
            table[target, : self.rows[count][source]] = table[source, : self.rows[count][source]]
        # Swap, then clear. After a plain `lists[target] = lists[source]` both rows would share one
        # list. Vacating the source would erase the drafts of the request that has just moved, and
        # once that row is taken again, one request would compute the other's: wrong text, silently.
        lists = self.spec_token_ids
        lists[target], lists[source] = lists[source], lists[target]
        self._vacate(source)

    def _vacate(self, row: int) -> None:
        """With its counts at zero, nothing in the row's two tables is ever used again."""
        self.rows[row], self.params[row] = 0, None
        self.spec_token_ids[row].clear()

    def clear(self) -> None:
        """Empty every row, from any state, even one that a failed step left half changed."""
        self.request_ids.clear()
        self.row_of.clear()
        for row in range(len(self.rows)):
            self._vacate(row)


def spread(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Starts [5, 0] and counts [2, 3] give owners [0, 0, 1, 1, 1] and places [5, 6, 0, 1, 2]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) + (starts - counts.cumsum() + counts)[owners]


def write_ragged(
    table: np.ndarray, rows: np.ndarray, starts: np.ndarray, lists: list[list[int]]
) -> np.ndarray:
    """Write lists[i] into table[rows[i]] from starts[i] on, all at once. Returns their lengths."""
    counts = np.fromiter(map(len, lists), np.int32, len(lists))
    owners, places = spread(starts, counts)
    table[rows[owners], places] = np.fromiter(chain.from_iterable(lists), np.int32, len(owners))
    return counts
