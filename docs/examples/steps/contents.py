"""Turns a recording into the data that the page reads, and into a few lines for the terminal."""

from dataclasses import asdict
from numbers import Integral
from statistics import mean
from typing import Any

from nanoserve.engine.detokenizer import BROKEN, Detokenizer
from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.scheduler.request import Request
from steps.recording import Recording

MOST_EXTRA_TOKENS = 100  # that are shown beyond a request's limit
NO_TOKEN = -1


def as_data(title: str, recording: Recording) -> dict[str, Any]:
    config = recording.config
    token_texts = _token_texts(recording)
    requests = []
    for request_id, completion in sorted(recording.completions.items()):
        token_ids = _token_ids(completion.request)
        request = {
            "id": request_id,
            "label": recording.labels[request_id],
            "prompt": recording.prompts[request_id],
            "reply": completion.text,
            "token_ids": token_ids,
            "split_texts": _split_texts(token_ids, token_texts, recording.tokenizer),
            "num_prompt_tokens": completion.request.num_prompt_tokens,
            "finish_reason": completion.finish_reason,
        }
        requests.append(request)
    return {
        "title": title,
        "model": str(config.model),
        "token_budget": config.token_budget,
        "max_num_seqs": config.max_num_seqs,
        "block_size": config.block_size,
        "num_blocks": recording.num_blocks,
        "requests": requests,
        "steps": recording.steps,
        "token_texts": token_texts,
        "summary": _totals(recording),
        "failure": asdict(recording.failure) if recording.failure else None,
    }


def _token_ids(request: Request) -> list[int]:
    """A bug may put anything among them, or add to them without end."""
    kept = request.token_ids[: request.max_length + MOST_EXTRA_TOKENS]
    return [int(token) if isinstance(token, Integral) else NO_TOKEN for token in kept]


def _token_texts(recording: Recording) -> dict[int, str]:
    tokens: set[int] = set()
    for completion in recording.completions.values():
        tokens.update(_token_ids(completion.request))
    for step in recording.steps:
        for work in step.work:
            tokens.update(work.drafts)
    real = sorted(token for token in tokens if 0 <= token < 2**31)  # a bug may make others
    return {token: recording.tokenizer.decode_continuation([token]) for token in real}


def _split_texts(
    token_ids: list[int], token_texts: dict[int, str], tokenizer: Tokenizer
) -> dict[int, str]:
    """By position, the texts of tokens that hold only some of a character's bytes, as of an emoji.

    The token that completes a character gets all of it. One that leaves it open ends in BROKEN.
    """
    texts = {}
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    for position, token in enumerate(token_ids):
        if BROKEN not in token_texts.get(token, ""):
            detokenizer.flush()
            continue
        texts[position] = detokenizer.add(token)
        if detokenizer.held:
            texts[position] += BROKEN
    return texts


def _totals(recording: Recording) -> str:
    steps = recording.steps
    ends = [number for number, step in enumerate(steps, start=1) for _ in step.finished]
    num_tokens = sum(work.count for step in steps for work in step.work)
    num_preemptions = sum(len(step.preempted) for step in steps)
    totals = (
        f"Steps: {len(steps):,}. Tokens computed: {num_tokens:,}. Preemptions: {num_preemptions:,}."
        f" Finished: {len(ends):,} of {len(recording.completions):,}"
    )
    return f"{totals}, on average at step {mean(ends):.1f}." if ends else f"{totals}."


def summary(recording: Recording) -> str:
    """The totals, the first warning, and why the run stopped early."""
    lines = [_totals(recording)]
    for number, step in enumerate(recording.steps, start=1):
        if step.warnings:
            lines.append(f"The first warning is in step {number}. {step.warnings[0]}")
            break
    if recording.failure:
        lines.append(f"Stopped in step {len(recording.steps)}. {recording.failure.summary}")
    return "\n".join(lines)
