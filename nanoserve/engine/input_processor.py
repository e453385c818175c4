"""Turns what a user submits into a Job. Bad input is refused here, before any work starts."""

import os
import random
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any

from nanoserve.engine.completion import Completion, Job
from nanoserve.loading.adapters import ADAPTER_FILES, read_adapter
from nanoserve.loading.hub import locate
from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.options.checks import check, check_list, check_names
from nanoserve.options.outputs import Adapter, LoRARequest
from nanoserve.options.sampling_params import BIG, SamplingParams
from nanoserve.scheduler.grammar import GrammarCompiler
from nanoserve.scheduler.ngram import NgramProposer
from nanoserve.scheduler.request import Request
from nanoserve.worker.tp_worker import TpModelWorker

Prompt = str | list[int] | dict[str, Any]
CHARACTERS_PER_TOKEN = 32  # text that averages more cannot be real, and is not worth tokenising


class Intake:
    def __init__(self, worker: TpModelWorker, tokenizer: Tokenizer | None) -> None:
        self.config, self.model, self.max_length = worker.config, worker.model, worker.max_length
        self._tokenizer = tokenizer
        self._ids, self._seeds = count(), random.Random(self.config.seed)
        read = partial(read_adapter, worker.runner.weights, self.config.max_lora_rank)
        # A file's times and size are in the key, so an adapter that is saved again is read again.
        self._read_adapter = lru_cache(64)(lambda folder, stamps: read(folder))
        self._locate_adapter = lru_cache(64)(partial(locate, patterns=ADAPTER_FILES))

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(f"{self.config.model} has no tokenizer.json. Add it, or give ids.")
        return self._tokenizer

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer.backend.to_str(), self.model)

    def make_job(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None,
        lora: LoRARequest | None, streamed: bool,
    ) -> Job:  # fmt: skip
        text, token_ids = self._read_prompt(prompt)
        params = SamplingParams() if params is None else check("params", params, SamplingParams)
        params = replace(params)  # a copy, checked again: the caller may have changed theirs
        self._check_ids("stop_token_ids", params.stop_token_ids)
        self._check_ids("logit_bias", list(params.logit_bias or ()))
        tokenizer = self.tokenizer if params.stop else self._tokenizer
        adapter = None if lora is None else self._adapter(lora)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        max_length = min(len(token_ids) + (params.max_tokens or BIG), self.max_length)
        completions = []
        for index in range(params.n):
            sizes, own_seed = (len(token_ids), max_length), (seed + index) % 2**64
            request = Request(next(self._ids), token_ids.copy(), *sizes, params, own_seed, adapter)
            if params.structured_outputs:
                request.matcher = self._grammars.matcher(params.structured_outputs)
            if self.config.speculative_config:
                request.proposer = NgramProposer(self.config.speculative_config)
            completions.append(Completion(request, tokenizer, self.model.eos_token_ids, streamed))
        return Job(request_id, text, token_ids, completions)

    def render_chat(self, messages: Any, **options: Any) -> Prompt:
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        # The template writes BOS itself where the model wants one.
        return {"prompt": text, "prompt_token_ids": self._encode(text, add_special_tokens=False)}

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        if not isinstance(prompt, dict):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        check_names("A prompt", prompt, ("prompt", "prompt_token_ids"))
        text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if "prompt_token_ids" not in prompt:
            ids = self._encode(check("the prompt", text, str), add_special_tokens=True)
        if not 0 < len(check("a prompt that is not a string", ids, list)) < self.max_length:
            raise ValueError(
                f"The prompt has {len(ids or ())} tokens. It needs 1 to {self.max_length - 1}, to "
                f"leave room for a reply within max_model_len={self.max_length}."
            )
        return text, self._check_ids("the prompt's token ids", ids)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > (most := CHARACTERS_PER_TOKEN * self.max_length):
            raise ValueError(f"The prompt has {len(text):,} characters. Shorten it to {most:,}.")
        return self.tokenizer.encode(text, add_special_tokens)

    def _check_ids(self, name: str, ids: Any) -> list[int]:
        last = self.model.vocab_size - 1
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= last:
            return list(ids)  # the usual case, without a Python call for each token
        return check_list(name, ids, int, BIG, (0, last))

    def _adapter(self, lora: LoRARequest) -> Adapter:
        if not self.config.enable_lora:
            raise ValueError("A lora_request needs an engine that was made with enable_lora=True.")
        name = os.fspath(check("lora_request", lora, LoRARequest).lora_path)
        folder = Path(name).resolve() if os.path.isdir(name) else self._locate_adapter(name)
        stats = [path.stat() for file in ADAPTER_FILES if (path := folder / file).exists()]
        stamps = tuple((s.st_ctime_ns, s.st_mtime_ns, s.st_size) for s in stats)
        return self._read_adapter(folder, stamps)
