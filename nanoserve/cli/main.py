"""The command, as one loop around the step API."""

import logging
import os
import sys
import traceback
from argparse import Namespace
from contextlib import nullcontext
from functools import partial

from tqdm import tqdm

from nanoserve.cli import flags
from nanoserve.cli.conversation import converse, prompt_of
from nanoserve.cli.explain import explain
from nanoserve.cli.prompt_file import Record, read_records
from nanoserve.cli.results import OutputError, Tally, Writer, harmless, open_output, silence
from nanoserve.cli.signals import Terminated, raising_on_signals
from nanoserve.cli.text_file import STDIN, read_text
from nanoserve.cli.trace import tracing
from nanoserve.engine.engine import Engine
from nanoserve.llm import LLM
from nanoserve.options.lora_request import LoRARequest
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.refusals import BadInput, BadValue, naming


def main(argv: list[str]) -> int:
    writer = None
    try:
        args = flags.parse(argv)
        params = flags.sampling_params(args)
        refuse_conflicts(args)
        records = [] if args.chat else gather_records(args)
        all_params = [own_params(record, params, args) for record in records]
        if args.explain:
            logging.basicConfig(format="%(message)s")
            logging.getLogger("nanoserve").setLevel(logging.INFO)
        with LLM(**flags.engine_options(args)) as llm:
            lora = None if args.lora is None else LoRARequest(args.lora, 1, args.lora)
            for index, record in enumerate(records):
                with naming(record.place):
                    prompt = prompt_of(record.prompt, llm, args)
                    llm.engine.add_request(str(index), prompt, all_params[index], lora_request=lora)
            if args.explain:
                llm.engine.observer = partial(explain, llm.engine.scheduler, llm.get_tokenizer())
            alone = len(records) == 1 and all_params[0].n == 1
            trace = nullcontext() if args.trace is None else tracing(args.trace)
            with raising_on_signals(), trace, open_output(args.output) as out:
                if args.chat:
                    return converse(llm, params, lora, args)
                writer = Writer(out, records, as_json=args.output is not None, alone=alone)
                return run(llm.engine, writer, alone, args)
    except BrokenPipeError:
        silence(sys.stdout)
        return 141
    except (BadInput, OutputError) as error:
        one_line = " ".join(str(error).split())
        print("error:", harmless(one_line), file=sys.stderr)
        return 3 if isinstance(error, OutputError) else 2
    except KeyboardInterrupt as interrupt:
        status = 143 if isinstance(interrupt, Terminated) else 130
    except Exception:  # a bug, in the engine or in a change to it
        traceback.print_exc()
        status = 4
    if writer:
        saved = f"{writer.num_written} of {len(records)} prompts"
        print(f"[stopped early: the results of {saved} are in {out.name}]", file=sys.stderr)
    return status


def refuse_conflicts(args: Namespace) -> None:
    inputs = args.prompts, args.input, args.input_format, args.input_encoding, args.prompt_key
    if args.chat and (any(inputs) or args.output or args.raw or args.n > 1):
        raise BadValue("--chat takes what you type. Drop prompts, --input, --output, --raw, --n.")
    if args.trace and args.output and os.path.realpath(args.trace) == os.path.realpath(args.output):
        raise BadValue("--trace would overwrite --output. Choose another file.")
    for flag, target in ("--output", args.output), ("--trace", args.trace):
        if target is None or not os.path.isfile(target):
            continue
        for source in args.input, args.json_schema, STDIN:
            if source is not None and os.path.isfile(source) and os.path.samefile(source, target):
                raise BadValue(f"{flag} would overwrite the input. Choose another file.")


def gather_records(args: Namespace) -> list[Record]:
    if args.input is not None:
        if args.prompts:
            raise BadValue("Give prompts as arguments or with --input, not both.")
        text = read_text(args.input, args.input_encoding or "utf-8")
        records = read_records(
            args.input, text, args.input_format, args.prompt_key or [], args.copy_key
        )
    elif args.input_format or args.input_encoding or args.prompt_key:
        raise BadValue(
            "--input-format, --input-encoding and --prompt-key describe --input. Add --input FILE, "
            "or --input -."
        )
    else:
        records = []
        for number, prompt in enumerate(args.prompts or piped_prompts(), start=1):
            records.append(Record(f"prompt {number}", {"prompt": prompt}, prompt))
    if not records:
        raise BadValue("There is no prompt. Give an argument, a pipe or --input, or use --chat.")
    return records


def own_params(record: Record, params: SamplingParams, args: Namespace) -> SamplingParams:
    if not record.options:
        return params
    with naming(record.place):
        return flags.with_own_options(params, record.options, args)


def piped_prompts() -> list[str]:
    """All of standard input is one prompt."""
    if not sys.stdin or sys.stdin.isatty():
        return []
    text = read_text("-").removesuffix("\n")
    return [text] if text.strip() else []


def run(engine: Engine, writer: Writer, alone: bool, args: Namespace) -> int:
    streaming = alone and args.output is None and not args.explain
    tally = Tally()
    try:
        with tqdm(writer.records, unit="prompt", leave=False, disable=alone or args.explain) as bar:
            while engine.has_unfinished_requests():
                for result in engine.step():
                    tally.note(result)
                    if result.finished:
                        writer.hold(result)
                        bar.update()
                    elif streaming:
                        writer.stream(result)
                writer.write_what_is_due()
    finally:
        writer.write_all_finished()
    print(f"[{engine.config.device}, {engine.config.backend}: {tally}]", file=sys.stderr)
    return 1 if tally.endings["abort"] else 0
