"""Tells whether a prompt leaves the model thinking, so that its reply has no <think> of its own.

Some chat templates open the thinking for the model, and a client may ask it to continue a message
that stops in the middle of a thought.
"""

from typing import Any

from tool_calls import Json
from tool_parser import ToolParser

from nanoserve.loading.messages import read_messages
from nanoserve.loading.tokenizer import Tokenizer

MARK = "NANOSERVE_MESSAGE_ENDS_HERE"


def prompt_ends_in_thinking(messages: list[Any], options: Json, tokenizer: Tokenizer) -> bool:
    """`options` are the arguments for the chat template."""
    parser = ToolParser(parallel=True)
    parser.read(open_turn(messages, options, tokenizer), is_last=True)
    return parser.is_thinking


def open_turn(messages: list[Any], options: Json, tokenizer: Tokenizer) -> str:
    """The end of the prompt that the reply goes on from. A tag in an earlier message is only text.

    Only the template knows where a message ends. So we mark each end, and look for the last mark.
    """
    copies = read_messages(messages, knows_developers=True)
    is_continued = options["continue_final_message"] and copies[-1]["role"] == "assistant"
    finished = copies[:-1] if is_continued else copies
    for message in finished:
        if message["content"]:
            message["content"] += MARK
    text = tokenizer.apply_chat_template(copies, tokenize=False, **options)
    return text.rpartition(MARK)[2]
