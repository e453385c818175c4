"""Puts a recording and the files in the folder web together, as one file that needs no other."""

import base64
import gzip
import json
from dataclasses import asdict
from pathlib import Path
from statistics import mean
from string import Template
from typing import Any

from nanoserve.interrupts import deferred_interrupt
from steps.recording import Recording

WEB = Path(__file__).parent / "web"
STYLES = "page.css", "chart.css"
SCRIPTS = (
    "text.js",
    "history.js",
    "chart.js",
    "story.js",
    "pool.js",
    "batches.js",
    "frame.js",
    "main.js",
)


def write(path: Path, title: str, recording: Recording) -> None:
    with deferred_interrupt():  # a second Ctrl-C must not lose what the first has saved
        as_json = json.dumps(_as_data(title, recording), default=vars, separators=(",", ":"))
        # Steps are much alike, so gzip keeps a long run small. And nothing in base64 is markup,
        # whatever the prompts contain.
        packed = base64.encodebytes(gzip.compress(as_json.encode(), mtime=0))
        page = Template(_read("page.html")).substitute(
            style="\n".join(_read(name) for name in STYLES),
            script="\n".join(_read(name) for name in SCRIPTS),
            run=packed.decode(),
        )
        path.write_text(page, encoding="utf-8", newline="\n")


def _read(name: str) -> str:
    return (WEB / name).read_text(encoding="utf-8")


def _as_data(title: str, recording: Recording) -> dict[str, Any]:
    config = recording.config
    requests = []
    for request_id, completion in sorted(recording.completions.items()):
        request = {
            "id": request_id,
            "label": recording.labels[request_id],
            "prompt": recording.prompts[request_id],
            "reply": completion.text,
            "token_ids": [int(token) for token in completion.request.token_ids],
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
        "token_texts": _token_texts(recording),
        "summary": _totals(recording),
        "failure": asdict(recording.failure) if recording.failure else None,
    }


def _token_texts(recording: Recording) -> dict[int, str]:
    tokens: set[int] = set()
    for completion in recording.completions.values():
        tokens.update(int(token) for token in completion.request.token_ids)
    for step in recording.steps:
        for work in step.work:
            tokens.update(work.drafts)
    real = sorted(token for token in tokens if 0 <= token < 2**31)  # a bug may make others
    return {token: recording.tokenizer.decode_continuation([token]) for token in real}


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
    """For the terminal: the totals, the first warning, and why the run stopped early."""
    lines = [_totals(recording)]
    for number, step in enumerate(recording.steps, start=1):
        if step.warnings:
            lines.append(f"The first warning is in step {number}. {step.warnings[0]}")
            break
    if recording.failure:
        lines.append(f"Stopped in step {len(recording.steps)}. {recording.failure.summary}")
    return "\n".join(lines)
