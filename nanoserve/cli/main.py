"""The command, as one loop around the step API."""

import logging
import os
import sys
import time
from argparse import Namespace
from collections import Counter
from functools import partial
from typing import Any, TextIO

from tqdm import tqdm

from nanoserve.cli import flags
from nanoserve.cli.explain import explain
from nanoserve.cli.prompt_file import Record, read_prompts, read_text
from nanoserve.cli.results import Writer, harmless
from nanoserve.engine.engine import Engine
from nanoserve.llm import LLM
from nanoserve.options.checks import naming
from nanoserve.options.lora_request import LoRARequest
from nanoserve.options.outputs import RequestOutput
from nanoserve.options.sampling_params import SamplingParams

STDIN, STDOUT = 0, 1  # as file descriptors


def main(argv: list[str]) -> int:
    try:
        args = flags.parse(argv)
        params = flags.sampling_params(args)
        refuse_to_overwrite(args)
        records = gather_records(args)
        if args.explain:
            logging.basicConfig(format="%(message)s")
            logging.getLogger("nanoserve").setLevel(logging.INFO)
        with LLM(**flags.engine_options(args)) as llm:
            submit(llm.engine, records, params, args)
            # Only now, so that a run which fails to start leaves an earlier output as it was.
            if args.output in (None, "-"):
                return run(llm.engine, records, sys.stdout, args)
            with open(args.output, "w", encoding="utf-8") as out:
                return run(llm.engine, records, out, args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)  # or Python's last flush would complain
        return 141
    except (ValueError, TypeError, OSError) as error:
        one_line = " ".join(str(error).split())
        print("error:", harmless(one_line), file=sys.stderr)
        return 2


def refuse_to_overwrite(args: Namespace) -> None:
    if args.output is None or not os.path.isfile(args.output):
        return
    for source in args.input, args.json_schema, STDIN:
        if source is not None and os.path.isfile(source) and os.path.samefile(source, args.output):
            raise ValueError("--output would overwrite the input. Choose another file.")


def gather_records(args: Namespace) -> dict[str, Record]:
    """The prompts, each under the name that an error would call it by."""
    if args.input is not None:
        if args.prompts:
            raise ValueError("Give prompts as arguments or with --input, not both.")
        records = read_prompts(args.input, args.input_format)
    elif args.input_format:
        raise ValueError("--input-format describes --input. Add --input FILE, or --input -.")
    else:
        prompts = args.prompts or piped_prompts()
        records = {f"prompt {i}": {"prompt": prompt} for i, prompt in enumerate(prompts, start=1)}
    if not records:
        raise ValueError("There is no prompt. Give one as an argument, on a pipe or with --input.")
    return records


def piped_prompts() -> list[str]:
    """All of standard input is one prompt."""
    if not sys.stdin or sys.stdin.isatty():
        return []
    text = read_text("-").removesuffix("\n")
    return [text] if text.strip() else []


def submit(
    engine: Engine, records: dict[str, Record], params: SamplingParams, args: Namespace
) -> None:
    lora = None if args.lora is None else LoRARequest(args.lora, 1, args.lora)
    for place, record in records.items():
        with naming(place):
            prompt: Any = record.get("prompt")
            if args.raw and prompt is None:
                raise ValueError('"messages" need the chat template. Drop --raw.')
            if not args.raw:
                messages = record.get("messages", [{"role": "user", "content": prompt}])
                prompt = engine.render_chat(messages, add_generation_prompt=True)
            engine.add_request(place, prompt, params, lora_request=lora)


def run(engine: Engine, records: dict[str, Record], out: TextIO, args: Namespace) -> int:
    alone = len(records) == 1 and args.n == 1
    streaming = alone and args.output is None and not args.explain
    if args.explain:
        engine.observer = partial(explain, engine.scheduler, engine.get_tokenizer())
    writer = Writer(out, records, as_json=args.output is not None, alone=alone)
    tally = Tally()
    try:
        with tqdm(records, unit="prompt", leave=False, disable=alone or args.explain) as bar:
            while engine.has_unfinished_requests():
                for result in engine.step():
                    tally.note(result)
                    if result.finished:
                        writer.hold(result)
                        bar.update()
                    elif streaming:
                        writer.stream(result)
                writer.write_what_is_due()
    except KeyboardInterrupt:
        writer.write_all_finished()
        raise
    print(f"[{engine.config.device}, {engine.config.backend}: {tally}]", file=sys.stderr)
    return 1 if tally.endings["abort"] else 0


class Tally:
    """What the closing line says."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.first_token: float | None = None
        self.num_tokens = 0
        self.endings: Counter[str | None] = Counter()

    def note(self, result: RequestOutput) -> None:
        if self.first_token is None:
            self.first_token = time.perf_counter() - self.start
        if result.finished:
            for sample in result.outputs:
                self.num_tokens += len(sample.token_ids)
                self.endings[sample.finish_reason] += 1

    def __str__(self) -> str:
        rate = self.num_tokens / (time.perf_counter() - self.start)
        parts = [f"first token in {self.first_token:.2f} s"]
        parts.append(f"{self.num_tokens} tokens at {rate:.1f} tokens/s")
        if self.endings["length"]:
            parts.append(f"{self.endings['length']} cut off at the length limit")
        if self.endings["abort"]:
            parts.append(f"{self.endings['abort']} ended by a failed grammar")
        return ", ".join(parts)
