"""The public face: vLLM's `LLM`, as loops around `Engine.step`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from nanoserve.engine.completion import Job
from nanoserve.engine.engine import Engine
from nanoserve.engine.input_processor import Prompt
from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.options.checks import check, check_list, naming
from nanoserve.options.engine_config import EngineConfig
from nanoserve.options.outputs import LoRARequest, RequestOutput, Stats
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.worker import sleep
from nanoserve.worker.tp_worker import TpModelWorker

Params = SamplingParams | list[SamplingParams] | None
Adapters = LoRARequest | list[LoRARequest | None] | None


class LLM:
    def __init__(self, model: str | os.PathLike, **options: Any) -> None:
        """Load a hub name or a folder. The options are the fields of `EngineConfig`."""
        self.engine = Engine(EngineConfig(model, **options))

    def generate(
        self, prompts: Prompt | list[Prompt], sampling_params: Params = None,
        *, use_tqdm: bool = True, lora_request: Adapters = None,
    ) -> list[RequestOutput]:  # fmt: skip
        """Complete each prompt. Params and adapters may be lists, one for each."""
        batch: Any = prompts
        if not isinstance(prompts, list | tuple) or (prompts and isinstance(prompts[0], Number)):
            batch = [prompts]
        params = _one_each("sampling_params", sampling_params, len(batch))
        adapters = _one_each("lora_request", lora_request, len(batch))
        jobs = []
        for index, request in enumerate(zip(batch, params, adapters)):
            with naming(f"Prompt {index}"):
                jobs.append(self.engine.intake.make_job(str(index), *request, streamed=False))
        with self._running(jobs):
            for job in tqdm(jobs, unit="prompt") if check("use_tqdm", use_tqdm, bool) else jobs:
                while not self.engine.advance(job):
                    pass
        return [job.output() for job in jobs]

    def chat(
        self, messages: list, sampling_params: Params = None,
        *, use_tqdm: bool = True, lora_request: Adapters = None,
        add_generation_prompt: bool = True, chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:  # fmt: skip
        """Reply to one conversation, or to each of a list of them."""
        many = check("messages", messages, list) and isinstance(messages[0], list)
        options = {"add_generation_prompt": add_generation_prompt}
        options |= check("chat_template_kwargs", chat_template_kwargs or {}, dict)
        prompts = []
        for index, conversation in enumerate(messages if many else [messages]):
            with naming(f"Conversation {index}"):
                prompts.append(self.engine.intake.render_chat(conversation, **options))
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Iterator[str]:
        """Yield one prompt's completion in pieces. Dropping the iterator aborts the request."""
        self.get_tokenizer()
        job = self.engine.intake.make_job("0", prompt, sampling_params, None, streamed=True)
        if len(job.completions) > 1:
            raise ValueError("stream yields one text, so n must be 1. Use generate for more.")
        return self._pieces(job)

    def _pieces(self, job: Job) -> Iterator[str]:
        shown, finished = 0, False
        with self._running([job]):
            while not finished:
                with self.engine.lock:  # another thread's step may be half way through our text
                    finished, text = self.engine.advance(job), job.completions[0].text
                if piece := text[shown:]:
                    shown = len(text)
                    yield piece
        if job.completions[0].finish_reason == "abort":
            raise RuntimeError(f"The reply was cut short: {job.completions[0].stop_reason}")

    @contextmanager
    def _running(self, jobs: list[Job]) -> Iterator[None]:
        try:
            self.engine.submit(jobs)
            yield
        except BaseException:
            self.engine.cancel(jobs)
            raise

    def sleep(self, level: int = 1) -> None:
        """Give the device's memory back. Level 1 keeps the weights on the host; 2 drops them."""
        self.engine.restart(sleep.sleep, check("level", level, int, (1, 2)))

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Undo `sleep`: all of it, or only "weights" or "kv_cache"."""
        given = sleep.TAGS if tags is None else tags
        self.engine.wake_up(check_list("tags", given, str, len(sleep.TAGS), sleep.TAGS))

    def is_sleeping(self) -> bool:
        return bool(self.engine.worker.asleep)

    def reload_weights(self, weights: Iterable[tuple[str, Tensor]] | None = None) -> None:
        """Replace every weight, in one call or over several. None reads the checkpoint again."""
        if weights is None:
            return self.engine.restart(TpModelWorker.load_weights, None)
        pairs = list(weights.items() if isinstance(weights, dict) else weights)
        if not pairs or not all(isinstance(pair, tuple | list) for pair in pairs):
            raise TypeError("Give one or more (name, tensor) pairs, as from named_parameters().")
        tensors = self.engine.worker.runner.weights.check(pairs)
        if self.engine.config.tensor_parallel_size > 1:  # they are about to be pickled
            tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        self.engine.restart(TpModelWorker.load_weights, tensors)

    def reset_prefix_cache(self) -> bool:
        self.engine.restart()
        return True

    def get_tokenizer(self) -> Tokenizer:
        return self.engine.intake.tokenizer

    def stats(self) -> Stats:
        return self.engine.stats()

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _one_each(name: str, value: Any, count: int) -> Any:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} items for {count} prompts. Give one for each.")
    return value
