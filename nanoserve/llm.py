"""The public face: vLLM's `LLM`, as loops around the engine's step."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from nanoserve.engine.completion import ParentRequest
from nanoserve.engine.engine import Engine
from nanoserve.loading.hub import locate
from nanoserve.loading.model_config import CONFIG_FILES, read_sampling_defaults
from nanoserve.loading.prompts import Prompt
from nanoserve.loading.tokenizer import Tokenizer
from nanoserve.options.checks import as_list, check, check_list, check_names
from nanoserve.options.engine_config import EngineConfig
from nanoserve.options.lora_request import LoRARequest
from nanoserve.options.outputs import RequestOutput, Stats
from nanoserve.options.sampling_params import SamplingParams
from nanoserve.refusals import BadType, BadValue, naming
from nanoserve.worker import reload, sleep

Params = SamplingParams | list[SamplingParams] | None
Adapters = LoRARequest | list[LoRARequest | None] | None
NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]


class LLM:
    def __init__(self, model: str | os.PathLike, **options: Any) -> None:
        """Load a hub name or a folder. The options are the fields of `EngineConfig`."""
        self.engine = Engine(EngineConfig(model, **options))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Complete each prompt. Params and adapters may be lists, one for each."""
        check("use_tqdm", use_tqdm, bool)
        batch = _list_of_prompts(as_list(prompts))
        params = _one_each("sampling_params", as_list(sampling_params), len(batch))
        adapters = _one_each("lora_request", as_list(lora_request), len(batch))
        process = self.engine.input_processor.process
        parents = []
        for i, prompt in enumerate(batch):
            with naming(f"Prompt {i}"):
                parents.append(process(str(i), prompt, params[i], adapters[i]))
        with self._running(parents):
            for parent in tqdm(parents, unit="prompt") if use_tqdm else parents:
                while not self.engine.advance(parent):
                    pass
        return [parent.output() for parent in parents]

    def chat(
        self,
        messages: Sequence,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: dict[str, Any] | None = None,
        chat_template: str | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        **unknown: Any,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list of them."""
        given = check("messages", as_list(messages), list)
        conversations = given if given and isinstance(as_list(given[0]), list) else [given]
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template": chat_template,
            "tools": tools,
        }
        also_known = "sampling_params", "use_tqdm", "lora_request", "chat_template_kwargs"
        check_names("chat", unknown, known=[*options, *also_known])
        options |= check("chat_template_kwargs", chat_template_kwargs or {}, dict)
        prompts = []
        for i, conversation in enumerate(conversations):
            with naming(f"Conversation {i}"):
                prompts.append(self.engine.render_chat(conversation, **options))
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[str]:
        """Yield one prompt's completion in pieces. Dropping the iterator aborts the request."""
        self.get_tokenizer()  # fails now if there is none
        process = self.engine.input_processor.process
        parent = process("0", prompt, sampling_params, lora_request, streamed=True)
        if len(parent.completions) > 1:
            raise BadValue("stream yields one text, so n must be 1. Use generate for more.")
        if sampling_params is not None and not sampling_params.detokenize:
            raise BadValue("stream yields text. Drop detokenize=False.")
        return self._pieces(parent)

    def _pieces(self, parent: ParentRequest) -> Iterator[str]:
        (completion,) = parent.completions
        num_shown = 0
        finished = False
        with self._running([parent]):
            while not finished:
                with self.engine.lock:  # another thread's step may be half way through our text
                    finished = self.engine.advance(parent)
                    piece = completion.text[num_shown:]
                if piece:
                    num_shown += len(piece)
                    yield piece
        if completion.finish_reason == "abort":
            raise RuntimeError(f"The reply was cut short: {completion.stop_reason}")

    @contextmanager
    def _running(self, parents: list[ParentRequest]) -> Iterator[None]:
        try:
            self.engine.submit(parents)
            yield
        except BaseException:
            self.engine.cancel(parents)
            raise

    def sleep(self, level: int = 1) -> None:
        """Give the device's memory back. Level 1 keeps the weights on the host; 2 drops them."""
        self.engine.change_worker(sleep.sleep, check("level", level, int, (1, 2)))

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Undo `sleep`: all of it, or only "weights" or "kv_cache"."""
        given = sleep.TAGS if tags is None else tags
        tags = check_list("tags", given, str, most=len(sleep.TAGS), limits=sleep.TAGS)
        if self.is_sleeping():
            self.engine.change_worker(sleep.wake_up, tags)

    def is_sleeping(self) -> bool:
        return bool(self.engine.worker.asleep)

    def reload_weights(self, weights: NamedTensors | None = None) -> None:
        """Replace every weight, in one call or over several. None reads the checkpoint again."""
        if weights is None:
            self.engine.change_worker(reload.load_checkpoint)
            return
        pairs = list(weights.items() if isinstance(weights, Mapping) else weights)
        if not pairs or not all(isinstance(pair, tuple | list) for pair in pairs):
            raise BadType("Give one or more (name, tensor) pairs, as from named_parameters().")
        held = self.engine.worker.runner.weights
        tensors = reload.check_tensors(held, dict(pairs))
        tables = reload.fingerprint_tables(held, tensors)
        if self.engine.ranks:  # they are about to be pickled
            tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        if tensors:
            self.engine.change_worker(reload.load_tensors, tensors, tables)

    def reset_prefix_cache(self) -> bool:
        self.engine.change_worker(sleep.release_cache)
        return True

    def get_tokenizer(self) -> Tokenizer:
        return self.engine.prompts.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json recommends. It applies only if you pass it."""
        config = self.engine.config
        folder = locate(config.model, CONFIG_FILES, config.revision, any_of=True)
        with naming(str(folder / "generation_config.json")):
            return SamplingParams(**read_sampling_defaults(folder))

    def stats(self) -> Stats:
        return self.engine.stats()

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _list_of_prompts(prompts: Any) -> list:
    is_token_ids = isinstance(prompts, list) and prompts and isinstance(prompts[0], Number)
    return [prompts] if is_token_ids or not isinstance(prompts, list) else prompts


def _one_each(name: str, value: Any, count: int) -> Any:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise BadValue(f"{name} has {len(value)} items for {count} prompts. Give one for each.")
    return value
