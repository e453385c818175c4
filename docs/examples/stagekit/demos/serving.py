"""What the demonstrations share: the real model, some questions, and a count of what it does."""

from typing import Any

from nanoserve import LLM, SamplingParams
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.scheduler.schedule_batch import ScheduleBatch
from nanoserve.worker.model_worker_batch import ModelWorkerBatch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Name the largest planet.",
    "Who wrote Hamlet?",
    "What do bees make?",
    "Where do penguins live?",
]
STORY = (
    "The lighthouse at Skerry Point was built in 1871, of granite from the mainland. Its tower is "
    "40 metres high, and is painted red. For a century three keepers lived there, and a boat "
    "brought their food every second week. They kept goats, and grew potatoes behind a wall. The "
    "lamp burned oil until 1952, when a cable was laid. Today the keepers' house is a museum, "
    "which is open on Sundays, and the rocks below it are home to seals."
)


def start(**options: Any) -> LLM:
    """The `torch` back end runs kernels/reference.py. The default, numba, would go round it."""
    usual = {"device": "cpu", "backend": "torch", "enable_prefix_caching": False}
    return LLM(MODEL, **usual | options)


def ask(llm: LLM, questions: list[str], max_tokens: int | list[int]) -> list[tuple[str, str]]:
    limits = [max_tokens] * len(questions) if isinstance(max_tokens, int) else max_tokens
    params = [SamplingParams(temperature=0, max_tokens=limit) for limit in limits]
    conversations = [[{"role": "user", "content": question}] for question in questions]
    results = llm.chat(conversations, params, use_tqdm=False)
    shown = [question.removeprefix(STORY).strip() for question in questions]
    return [(question, result.outputs[0].text) for question, result in zip(shown, results)]


class Meter:
    """Counts what each step was given to do, and trusts no figure that the engine reports."""

    def __init__(self, llm: LLM) -> None:
        self.tokens: list[int] = []  # each of these has an item for each step
        self.requests: list[int] = []
        self.blocks: list[int] = []
        self.num_preempted = 0
        llm.engine.observer = self.note

    def note(
        self, decided: ScheduleBatch, sent: ModelWorkerBatch, tensors: ForwardBatch, _: object
    ) -> None:
        self.tokens.append(len(tensors.token_ids))
        self.requests.append(len(tensors.seq_lens))
        held = {block for request in decided.requests for block in request.block_ids}
        self.blocks.append(len(held))
        self.num_preempted += len(decided.preempted)

    @property
    def steps(self) -> int:
        return len(self.tokens)
