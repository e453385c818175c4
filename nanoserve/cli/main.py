"""python -m nanoserve.generate: the command, as one loop around the step API."""

import json
import logging
import os
import re
import sys
import time
from argparse import Namespace
from collections import Counter, deque
from dataclasses import asdict
from functools import partial
from typing import Any, TextIO

from tqdm import tqdm

from nanoserve import LLM, LoRARequest, SamplingParams
from nanoserve.cli import flags
from nanoserve.cli.explain import explain
from nanoserve.cli.prompt_file import read_prompts, read_text
from nanoserve.engine.engine import Engine
from nanoserve.options.checks import naming
from nanoserve.options.outputs import RequestOutput

Record = dict[str, Any]  # "prompt" or "messages", and perhaps "id"
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# What json.dumps leaves alone, though it could reach a terminal, split a line, or not be encoded.
UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def main(argv: list[str]) -> int:
    try:
        args = flags.parse(argv)
        params, records = flags.sampling_params(args), gather_records(args)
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
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's last flush would complain
        return 141
    except (ValueError, TypeError, OSError) as error:
        print("error:", harmless(" ".join(str(error).split())), file=sys.stderr)
        return 2


def gather_records(args: Namespace) -> dict[str, Record]:
    """The prompts, each under the name that an error would call it by."""
    sources = [s for s in (args.input, args.json_schema, 0) if s is not None]  # 0: standard input
    for source in filter(os.path.isfile, sources):
        if os.path.isfile(args.output or "") and os.path.samefile(source, args.output):
            raise ValueError("--output would overwrite the input. Choose another file.")
    if args.input is not None:
        if args.prompts:
            raise ValueError("Give prompts as arguments or with --input, not both.")
        records = read_prompts(args.input, args.input_format)
    elif args.input_format:
        raise ValueError("--input-format describes --input. Add --input FILE, or --input -.")
    else:
        is_piped = not args.prompts and sys.stdin and not sys.stdin.isatty()
        piped = read_text("-").removesuffix("\n") if is_piped else ""
        prompts = args.prompts or [piped] * bool(piped.strip())
        records = {f"prompt {i + 1}": {"prompt": prompt} for i, prompt in enumerate(prompts)}
    if not records:
        raise ValueError("There is no prompt. Give one as an argument, on a pipe or with --input.")
    return records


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
                prompt = engine.intake.render_chat(messages, add_generation_prompt=True)
            engine.add_request(place, prompt, params, lora_request=lora)


def run(engine: Engine, records: dict[str, Record], out: TextIO, args: Namespace) -> int:
    alone = len(records) * args.n == 1
    streaming = alone and args.output is None and not args.explain
    if args.explain:
        engine.observer = partial(explain, engine.scheduler, engine.intake.tokenizer)
    write = partial(write_json, out) if args.output else partial(write_text, out, alone)
    unwritten, shown = deque(records), 0
    done: dict[str, RequestOutput] = {}
    start, first_token, num_tokens, endings = time.perf_counter(), 0.0, 0, Counter[str | None]()
    try:
        with tqdm(records, unit="prompt", leave=False, disable=alone or args.explain) as bar:
            while engine.has_unfinished_requests():
                for result in engine.step():
                    first_token = first_token or time.perf_counter() - start
                    if streaming:  # what is shown here is taken off the text
                        sample = result.outputs[0]
                        sample.text, shown = sample.text[shown:], len(sample.text)
                        if not result.finished:
                            print(harmless(sample.text), end="", file=out, flush=True)
                    if result.finished:
                        done[result.request_id] = result
                        num_tokens += sum(len(sample.token_ids) for sample in result.outputs)
                        endings.update(sample.finish_reason for sample in result.outputs)
                        bar.update()
                while unwritten and unwritten[0] in done:
                    with tqdm.external_write_mode():
                        write(records[unwritten[0]], done.pop(unwritten.popleft()))
    except KeyboardInterrupt:  # keep the results that were waiting for an earlier one
        for place in filter(done.__contains__, unwritten):
            write(records[place], done[place])
        raise
    rate, config = num_tokens / (time.perf_counter() - start), engine.config
    notes = f", {endings['length']} cut off at the length limit" * bool(endings["length"])
    notes += f", {endings['abort']} ended by a failed grammar" * bool(endings["abort"])
    speed = f"first token in {first_token:.2f} s, {num_tokens} tokens at {rate:.1f} tokens/s"
    print(f"[{config.device}, {config.backend}: {speed}{notes}]", file=sys.stderr)
    return int(bool(endings["abort"]))


def write_text(out: TextIO, alone: bool, record: Record, result: RequestOutput) -> None:
    for sample in result.outputs:
        print(harmless(sample.text), end="\n" if alone else "\n\n", file=out, flush=True)


def write_json(out: TextIO, record: Record, result: RequestOutput) -> None:
    for sample in result.outputs:
        line = json.dumps(record | asdict(sample), ensure_ascii=False)
        print(UNSAFE_IN_JSON.sub(lambda m: json.dumps(m[0])[1:-1], line), file=out, flush=True)


def harmless(text: str) -> str:
    """Spell out control characters, so that a model cannot drive the terminal."""
    return CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)
