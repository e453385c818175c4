"""--chat: a conversation, with a turn for each line."""

import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any

from nanoserve.cli.results import Tally, harmless
from nanoserve.cli.signals import Terminated
from nanoserve.interrupts import deferred_interrupt
from nanoserve.llm import LLM
from nanoserve.options.lora_request import LoRARequest
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.refusals import BadInput, BadValue


def prompt_of(given: str | list, llm: LLM, args: Namespace) -> Any:
    """What the engine is given for a text, or for messages."""
    if args.raw:
        if args.system is not None or not isinstance(given, str):
            raise BadValue('"messages" and --system need the chat template. Drop --raw.')
        return given
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if args.system is not None:
        messages = [{"role": "system", "content": args.system}, *messages]
    return llm.engine.render_chat(messages, add_generation_prompt=True)


def converse(llm: LLM, params: SamplingParams, lora: LoRARequest | None, args: Namespace) -> int:
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing)
    llm.engine.input_processor.process("flags", [0], params, lora)  # bad ones end the program now
    history: list[dict[str, str]] = []
    context = llm.engine.prompts.max_model_len
    while True:
        try:
            question = {"role": "user", "content": input(">>> " if sys.stdin.isatty() else "")}
            if not question["content"].strip():
                continue
            prompt = prompt_of([*history, question], llm, args)
            if len(prompt["prompt_token_ids"]) >= context:
                raise BadValue(
                    f"With that line, the conversation outgrows the context of {context:,} tokens. "
                    "Say less, or press Ctrl-D and start another."
                )
            llm.engine.add_request("turn", prompt, params, lora_request=lora)
            reply = {"role": "assistant", "content": ""}
            history += [question, reply]
            _stream_into(reply, llm)
        except EOFError:
            return 0
        except Terminated:
            raise
        except KeyboardInterrupt:  # what was said until now stays in the history
            llm.engine.abort_request("turn")
            print("\n[stopped; Ctrl-D ends the conversation]", file=sys.stderr)
        except BadInput as error:
            print("error:", harmless(str(error)), file=sys.stderr)


def _stream_into(reply: dict[str, str], llm: LLM) -> None:
    tally = Tally()
    while llm.engine.has_unfinished_requests():
        with deferred_interrupt():  # a step that is cut short would empty the prefix cache
            for result in llm.engine.step():
                tally.note(result)
                text = result.outputs[0].text
                print(harmless(text[len(reply["content"]) :]), end="", flush=True)
                reply["content"] = text
    print(flush=True)
    cached = f"{result.num_cached_tokens} of {len(result.prompt_token_ids)} prompt tokens"
    print(f"[{cached} from the prefix cache, {tally}]", file=sys.stderr)
