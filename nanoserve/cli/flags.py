"""The command's flags. Most are made from the options of EngineConfig and SamplingParams."""

import argparse
import dataclasses
import secrets
from typing import Any, NoReturn

from nanoserve.cli import json_file
from nanoserve.cli.text_file import read_text
from nanoserve.options.checks import kind_of
from nanoserve.options.engine_config import EngineConfig
from nanoserve.options.sampling_params import SamplingParams, StructuredOutputsParams
from nanoserve.refusals import BadValue, naming, refusing

# Where the command differs from the library: it should give a whole, sensible answer.
# And its process is its own, so freezing keeps no caller's garbage alive.
DEFAULTS = {"max_tokens": 1024, "temperature": 0.6, "freeze_gc": True}
WITHOUT_OWN_FLAG = {"seed", "enable_lora", "max_loras"}  # other flags set these
WITHOUT_OWN_FLAG |= {"max_logprobs", "detokenize", "enable_prompt_embeds"}  # of no use here
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ABOUT = """For example:
  %(prog)s "What is the capital of France?"
  %(prog)s --chat
  %(prog)s --input prompts.csv --output replies.jsonl

Generate text. Replies go to standard output, and all else to standard error."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadValue(f"{message} (see --help)")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("python -m nanoserve.generate", description=ABOUT, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.usage = "%(prog)s [options] [PROMPT ...]"
    add = parser.add_argument
    add("prompts", nargs="*", metavar="PROMPT", help="without one, standard input is the prompt")
    add("--model", default=MODEL, help="a hub name or a folder (default: %(default)s)")
    add("--input", metavar="FILE", help="text lines, JSON, JSON Lines or CSV; - is standard input")
    add("--input-format", choices=["text", "jsonl", "csv"], help="by default its name decides")
    add("--input-encoding", metavar="NAME", help="if it is not UTF-8, as in cp1252")
    add("--prompt-key", action="append", metavar="KEY", help="the prompts' key; repeat to join")
    add("--copy-key", action="append", default=[], metavar="KEY", help="only for the output")
    add("--output", metavar="FILE", help="write JSON Lines in place of text; - is standard output")
    add("--chat", action="store_true", help="hold a conversation, with a turn for each line")
    add("--system", metavar="TEXT", help="a system message, to go before each conversation")
    add("--raw", action="store_true", help="do not wrap prompts in the chat template")
    add("--seed", type=int, metavar="N", help="make the run repeatable")
    add("--explain", action="store_true", help="show the memory plan, and each step's batches")
    add("--trace", metavar="FILE", help="time each step, for https://ui.perfetto.dev to open")
    add = _add_options(parser, "sampling", SamplingParams)
    add("--stop", action="append", metavar="TEXT", help="stop at this text; may be repeated")
    add("--stop-token-ids", type=int, action="append", metavar="N", help="may be repeated")
    add("--logit-bias", metavar="JSON", help='by token id: {"42": -5}')
    add("--regex", help="the reply must match this")
    add("--json-schema", metavar="FILE", help="the reply must be JSON of this schema, or {...}")
    add = _add_options(parser, "engine", EngineConfig)
    add("--num-speculative-tokens", type=int, metavar="N", help="verify N n-gram drafts a step")
    add("--lora", metavar="ADAPTER", help="a PEFT adapter, as a folder or a hub name")
    # Prompts may stand between flags, but that kind of parsing does not honour "--".
    return parser.parse_args(argv) if "--" in argv else parser.parse_intermixed_args(argv)


def _add_options(parser: Parser, title: str, options: Any) -> Any:
    add = parser.add_argument_group(title).add_argument
    for field in dataclasses.fields(options):
        if not field.metadata or field.name in WITHOUT_OWN_FLAG:
            continue
        flag = "--" + field.name.replace("_", "-")
        kind = kind_of(field)
        default = DEFAULTS.get(field.name, field.default)
        help = field.metadata["help"]
        if default is not None:
            help += f" (default: {default})"
        if kind is bool:
            add(flag, default=default, help=help, action=argparse.BooleanOptionalAction)
        elif kind is str:
            choices = "|".join(field.metadata["limits"])
            add(flag, default=default, help=help, metavar=choices or None)
        else:
            add(flag, default=default, help=help, type=kind, metavar="N")
    return add


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    options = _pick(args, EngineConfig) | {"enable_lora": args.lora is not None, "max_loras": 1}
    if args.num_speculative_tokens is not None:
        options["speculative_config"] = {"num_speculative_tokens": args.num_speculative_tokens}
    return options | {"seed": secrets.randbits(63) if args.seed is None else args.seed}


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    # The seed is the engine's, so that a prompt which is given twice gets two samples.
    options = _pick(args, SamplingParams)
    del options["seed"]
    if args.output is None and (args.logprobs is not None or args.prompt_logprobs is not None):
        raise BadValue("logprobs are written only as JSON Lines. Add --output FILE.")
    if args.logit_bias is not None:
        biases = json_file.parse("--logit-bias", args.logit_bias)
        options["logit_bias"] = _with_token_ids("--logit-bias", biases)
    schema = args.json_schema
    if schema and not schema.startswith("{"):
        schema = read_text(schema)
    if args.regex is not None or schema is not None:
        with naming("--regex and --json-schema"):
            options["structured_outputs"] = StructuredOutputsParams(regex=args.regex, json=schema)
    return SamplingParams(**options)


def with_own_options(
    params: SamplingParams, options: dict[str, Any], args: argparse.Namespace
) -> SamplingParams:
    """The flags' sampling params, overridden by those that a line of the input has."""
    options = {name: _whole(value) for name, value in _without_nulls(options).items()}
    with naming("sampling_params"):
        for name in "logit_bias", "structured_outputs":  # a table gives each row every row's keys
            if isinstance(options.get(name), dict):
                options[name] = _without_nulls(options[name]) or getattr(params, name)
        if isinstance(options.get("logit_bias"), dict):
            options["logit_bias"] = _with_token_ids("logit_bias", options["logit_bias"])
        if isinstance(options.get("structured_outputs"), dict):
            options["structured_outputs"] = StructuredOutputsParams(**options["structured_outputs"])
        params = dataclasses.replace(params, **options)
        wants_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
        if args.output is None and (wants_logprobs or not params.detokenize):
            raise BadValue("logprobs and token ids are written only as JSON Lines. Add --output.")
    return params


def _with_token_ids(name: str, biases: Any) -> dict[int, float]:
    """JSON's keys are always strings."""
    with refusing((ValueError, TypeError), f'{name} must be like {{"42": -5}}.'):
        return {int(token): bias for token, bias in dict(biases).items()}


def _without_nulls(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _whole(value: Any) -> Any:
    """pandas writes a column of whole numbers as 5.0 if it has gaps."""
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _pick(args: argparse.Namespace, options: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(args).items() if key in options.__dataclass_fields__}
