"""Checks a prompt and its sampling params against the model, and makes the engine's own copies."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from nanoserve.loading.messages import read_messages
from nanoserve.loading.model_config import ModelConfig
from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.options.checks import check, check_list, check_names
from nanoserve.options.engine_config import EngineConfig
from nanoserve.options.sampling_params import BIG, MAX_COPIED_TOKENS, SamplingParams
from nanoserve.refusals import BadType, BadValue

Prompt = str | list[int] | dict[str, Any]
CHARACTERS_PER_TOKEN = 32  # text that averages more cannot be real, and is not worth tokenising


@dataclass
class PromptReader:
    config: EngineConfig
    model_config: ModelConfig
    tokenizer: Tokenizer | None
    max_model_len: int

    def get_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise BadValue(f"{self.config.model} has no tokenizer.json. Add it, or give ids.")
        return self.tokenizer

    def render_chat(self, messages: Any, **options: Any) -> Prompt:
        messages = read_messages(messages, knows_developers=True)  # it may hold an iterator
        apply = partial(self.get_tokenizer().apply_chat_template, messages, **options)
        text = self._check_text(apply(tokenize=False))
        # Not the text's own tokens, since a message may spell a special one.
        return {"prompt": text, "prompt_token_ids": apply(tokenize=True)}

    def read_params(self, params: SamplingParams | None) -> SamplingParams:
        if params is None:
            return SamplingParams()
        check("params", params, SamplingParams)
        copy = replace(params)  # which checks it again: the caller may have changed theirs
        self._check_ids("stop_token_ids", copy.stop_token_ids)
        self._check_ids("logit_bias", list(copy.logit_bias or ()))
        for name, count in ("logprobs", copy.logprobs), ("prompt_logprobs", copy.prompt_logprobs):
            if count is not None:
                check(f"{name}, given max_logprobs,", count, int, (0, self.config.max_logprobs))
        if copy.stop:
            self.get_tokenizer()  # fails now if there is none
        return copy

    def read(self, prompt: Prompt, params: SamplingParams) -> tuple[str | None, list[int], Any]:
        """The prompt's text if it has one, its token ids, and its embeddings if it has those."""
        first = prompt[0] if isinstance(prompt, list) and prompt else prompt
        if isinstance(first, dict) and "role" in first:
            raise BadType(
                "These are chat messages, and not a prompt. Call chat, or make a prompt of them "
                "with llm.engine.render_chat(messages, add_generation_prompt=True)."
            )
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        elif not isinstance(prompt, dict):
            prompt = {"prompt_token_ids": prompt}
        check_names("A prompt", prompt, ("prompt", "prompt_token_ids", "prompt_embeds"))
        text = prompt.get("prompt")
        embeds = None
        if "prompt_embeds" in prompt:
            embeds = self._read_embeds(prompt, params)
            ids = [0] * len(embeds)
        elif "prompt_token_ids" in prompt:
            ids = check("a prompt that is not a string", prompt["prompt_token_ids"], list)
        else:
            ids = self.get_tokenizer().encode(self._check_text(text))
        if not 0 < len(ids) < self.max_model_len:
            raise BadValue(
                f"The prompt has {len(ids)} tokens. It needs 1 to {self.max_model_len - 1}, to "
                f"leave room for a reply within max_model_len={self.max_model_len}."
            )
        if params.n * len(ids) > MAX_COPIED_TOKENS:
            raise BadValue(
                f"n={params.n} samples of a prompt of {len(ids):,} tokens are over "
                f"{MAX_COPIED_TOKENS:,} tokens. Ask for them in several calls."
            )
        return text, self._check_ids("the prompt's token ids", ids), embeds

    def _check_text(self, text: Any) -> str:
        most = CHARACTERS_PER_TOKEN * self.max_model_len
        if len(check("the prompt", text, str)) > most:
            raise BadValue(f"The prompt has {len(text):,} characters. Shorten it to {most:,}.")
        return text

    def _check_ids(self, name: str, ids: Any) -> list[int]:
        last = self.model_config.vocab_size - 1
        all_are_ints = set(map(type, ids)) == {int}
        if all_are_ints and min(ids) >= 0 and max(ids) <= last:
            return list(ids)  # the usual case, without a Python call for each token
        return check_list(name, ids, int, most=BIG, limits=(0, last))

    def _read_embeds(self, prompt: dict[str, Any], params: SamplingParams) -> np.ndarray:
        if not self.config.enable_prompt_embeds:
            raise BadValue("prompt_embeds need an LLM with enable_prompt_embeds=True.")
        check_names("A prompt with prompt_embeds", prompt, ("prompt", "prompt_embeds"))
        if params.prompt_logprobs is not None:
            raise BadValue("prompt_embeds have no tokens to score. Drop prompt_logprobs.")
        embeds = check("prompt_embeds", prompt["prompt_embeds"], torch.Tensor)
        if embeds.is_meta or not embeds.is_floating_point():
            raise BadType("prompt_embeds must be a floating-point tensor with data.")
        if embeds.dim() != 2 or embeds.shape[1] != self.model_config.hidden_size:
            raise BadValue(
                f"prompt_embeds has shape {list(embeds.shape)}, and must have "
                f"[tokens, {self.model_config.hidden_size}]. Give each prompt of a batch by itself."
            )
        embeds = embeds.detach().cpu().to(getattr(torch, self.config.dtype))
        if not embeds.isfinite().all():
            raise BadValue(
                f"prompt_embeds is not finite in {self.config.dtype}. Check what made it."
            )
        return embeds.float().numpy().copy()
