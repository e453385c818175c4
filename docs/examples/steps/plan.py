"""From the arguments to requests, each with the step at which it arrives.

The prompts, the sampling and the engine's options are read by the command's own code, so they mean
what they mean to `python -m nanoserve.generate`.
"""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from nanoserve import LLM, LoRARequest, SamplingParams
from nanoserve.cli import flags
from nanoserve.cli.conversation import prompt_of
from nanoserve.cli.main import gather_records, own_params
from nanoserve.cli.prompt_file import Record
from nanoserve.engine.completion import ParentRequest
from nanoserve.options.checks import check
from nanoserve.options.sampling_params import BIG
from nanoserve.refusals import BadValue, naming
from steps.scenes import COMMON_FLAGS, SCENES

# Where we differ from the command: short replies, and the same run before and after a change.
DEFAULT_FLAGS = ["--max-tokens", "32", "--seed", "0"]
# The command's flags for its own ways of showing a run. The page has no place for their results.
REFUSED = "output", "chat", "explain", "trace", "logprobs", "prompt_logprobs", "logprobs_mode"
LONGEST_TIMEOUT = 10**6  # seconds


@dataclass
class Plan:
    title: str
    args: Namespace  # the command's flags
    engine_options: dict[str, Any]
    records: list[Record]
    params: list[SamplingParams]  # for each record
    arrival_steps: list[int]  # for each record


@dataclass
class Arrival:
    step: int
    label: str  # the user's own words, without the chat template
    parent: ParentRequest


def read(own: Namespace, others: list[str]) -> Plan:
    args = flags.parse(others)
    _refuse_useless_flags(args)
    check("--step-timeout", own.step_timeout, int, (0, LONGEST_TIMEOUT))

    about_input = args.input, args.input_format, args.input_encoding, args.prompt_key
    if args.prompts or any(given is not None for given in about_input):
        if own.scene:
            raise BadValue("--scene has prompts of its own. Drop it, or drop your prompts.")
        title = "The engine, step by step"
        args = flags.parse(DEFAULT_FLAGS + others)
        records = gather_records(args)
        usual_steps = [1] * len(records)
    else:
        scene = SCENES[own.scene or "tour"]
        title = scene.title
        scene_flags = COMMON_FLAGS.split() + scene.flags.split()
        args = flags.parse(DEFAULT_FLAGS + scene_flags + others)  # the later flag wins
        args.prompts = [prompt for _, prompt in scene.prompts]
        records = gather_records(args)
        usual_steps = [step for step, _ in scene.prompts]

    params = flags.sampling_params(args)
    for record in records:
        _refuse_useless_options(record)
    return Plan(
        title=title,
        args=args,
        engine_options=flags.engine_options(args),
        records=records,
        params=[own_params(record, params, args) for record in records],
        arrival_steps=_arrival_steps(own, usual_steps),
    )


def _refuse_useless_flags(args: Namespace) -> None:
    unset = flags.parse([])
    for name in REFUSED:
        if getattr(args, name) != getattr(unset, name):
            flag = "--" + name.replace("_", "-")
            raise BadValue(
                f"{flag} is for python -m nanoserve.generate. This program writes only the page "
                "that --out names, so leave it out."
            )


def _refuse_useless_options(record: Record) -> None:
    for name in "logprobs", "prompt_logprobs", "detokenize":
        if record.options.get(name) is not None:
            raise BadValue(f"{record.place}: the page has no use for {name}. Leave it out.")


def _arrival_steps(own: Namespace, usual: list[int]) -> list[int]:
    if own.every is not None:
        check("--every", own.every, int, (0, BIG))
        return [1 + index * own.every for index in range(len(usual))]
    if own.arrivals is None:
        return usual
    if len(own.arrivals) != len(usual):
        raise BadValue(
            f"--arrivals has {len(own.arrivals)} steps for {len(usual)} prompts. "
            "Give one for each, or use --every."
        )
    return [check("each of --arrivals", step, int, (1, BIG)) for step in own.arrivals]


def make_requests(plan: Plan, llm: LLM) -> list[Arrival]:
    """All at once, so that a bad prompt is refused before the first step. None is submitted yet."""
    lora = None if plan.args.lora is None else LoRARequest(plan.args.lora, 1, plan.args.lora)
    arrivals = []
    for index, record in enumerate(plan.records):
        with naming(record.place):
            prompt = prompt_of(record.prompt, llm, plan.args)
            parent = llm.engine.input_processor.process(
                str(index), prompt, plan.params[index], lora, streamed=True
            )
        arrivals.append(Arrival(plan.arrival_steps[index], _label(record, parent), parent))
    return arrivals


def _label(record: Record, parent: ParentRequest) -> str:
    if isinstance(record.prompt, str):
        return record.prompt
    last = record.prompt[-1].get("content")
    return last if isinstance(last, str) else parent.prompt or ""
