"""--explain: prints each step as its three batches, within 80 columns."""

import sys
import textwrap
from os.path import commonprefix

from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.runner.sampler import Sampled
from nanoserve.scheduler.block_pool import BlockPool
from nanoserve.scheduler.schedule_batch import ScheduleBatch
from nanoserve.scheduler.scheduler import Scheduler
from nanoserve.worker.model_worker_batch import ModelWorkerBatch

LEGEND = "Blocks: a digit is its request's (r12 is 2), * shared, + cached, . empty"
MAP_WIDTH = 44
SHOWN_TENSORS = "token_ids", "block_table", "logits_indices", "lora_slots", "masks", "history"


def explain(
    scheduler: Scheduler, tokenizer: Tokenizer,
    scheduled: ScheduleBatch, crossed: ModelWorkerBatch, forward: ForwardBatch, sampled: Sampled,
) -> None:  # fmt: skip
    used, step = sum(scheduled.num_tokens), scheduler.stats.steps
    if step == 1:
        print(LEGEND, file=sys.stderr)
    budget = f"{used} of {used + scheduled.budget} tokens, {len(scheduler.waiting)} waiting"
    print(f"\nstep {step}: {budget}", file=sys.stderr)
    _show("ScheduleBatch", _decisions(scheduled, sampled))
    _show("ModelWorkerBatch", _changes(crossed))
    tensors = {name: getattr(forward, name) for name in SHOWN_TENSORS}
    _show("ForwardBatch", [f"{name}{[*t.shape]}" for name, t in tensors.items() if t is not None])
    _show("sampled", [repr(tokenizer.decode_continuation([token])) for token in sampled.token_ids])
    _show("blocks", [_map(scheduler.pool, scheduled), f"{scheduler.pool.num_free} free"])


def _show(title: str, items: list[str]) -> None:
    glued = ", ".join(item.replace(" ", "\0") for item in items)  # lines break between items only
    indents = {"initial_indent": f"  {title:18}", "subsequent_indent": " " * 20}
    text = textwrap.fill(glued or "-", 80, break_on_hyphens=False, max_lines=6, **indents)  # type: ignore
    print(text.replace("\0", " "), file=sys.stderr)


def _decisions(batch: ScheduleBatch, sampled: Sampled) -> list[str]:
    items, row = [f"r{request.id} PREEMPTED" for request in batch.preempted], 0
    for request, count in zip(batch.requests, batch.num_tokens):
        start, known = request.num_computed, len(request.token_ids)
        decoding = start == known - 1 and request not in batch.admitted
        why = "decode" if decoding else f"prefill {start}-{min(start + count, known)} of {known}"
        if request in batch.admitted:
            resumed = known > request.num_prompt_tokens
            why = f"{'resumed' if resumed else 'new'}: {why}" + f" ({start} cached)" * bool(start)
        if drafts := batch.drafts.get(request.id, []):
            accepted = len(commonprefix([drafts, sampled.token_ids[row:]]))
            why += f" + {len(drafts)} drafts ({accepted} accepted)"
        row += max(0, start + count - known + 1)
        items.append(f"r{request.id} {why}")
    return items


def _changes(batch: ModelWorkerBatch) -> list[str]:
    counts = {
        "tokens": sum(map(len, batch.new_token_ids)),
        "block ids": sum(map(len, batch.new_block_ids.values())),
        "drafts": sum(map(len, batch.draft_token_ids.values())),
        "masks": sum(map(len, batch.grammar_masks.values())),
        "adapters": len(batch.new_adapters),
    }
    items = [f"remove r{i}" for i in batch.removed] + [f"add r{new.id}" for new in batch.added]
    return items + [f"{name} +{count}" for name, count in counts.items() if count]


def _map(pool: BlockPool, batch: ScheduleBatch) -> str:
    marks = dict.fromkeys(pool.cached, "+")
    for request in batch.requests:
        marks |= {b: "*" if pool.users[b] > 1 else str(request.id % 10) for b in request.block_ids}
    shown = "".join(marks.get(block, ".") for block in range(min(pool.num_blocks, MAP_WIDTH)))
    return f"[{shown}{']' if pool.num_blocks <= MAP_WIDTH else '>'}"
