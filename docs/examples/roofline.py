"""Predict the time of a decode step from two numbers of this machine, and then measure it.

python docs/examples/roofline.py --plot roofline.svg
"""

import argparse
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from nanoserve import LLM, SamplingParams

BATCH_SIZES = [256, 128, 64, 32, 16, 8, 4, 2, 1]  # downwards, so that prompts are computed once
Row = dict[str, Any]  # one line of the table, by its columns' names


@dataclass(frozen=True)
class Machine:
    bandwidth: float  # bytes per second
    speed: float  # floating-point operations (FLOP) per second


@dataclass(frozen=True)
class Model:
    weight_bytes: int
    flop_per_token: int  # in the products with the weights
    kv_bytes_per_token: int
    flop_per_cached_token: int  # in attention


def predict(machine: Machine, model: Model, batch_size: int, cached_tokens: int) -> Row:
    """Each part of a step takes as long as the slower of its reading and its arithmetic."""
    read_weights = model.weight_bytes / machine.bandwidth
    multiply = batch_size * model.flop_per_token / machine.speed
    read_cache = cached_tokens * model.kv_bytes_per_token / machine.bandwidth
    attend = cached_tokens * model.flop_per_cached_token / machine.speed
    step = max(read_weights, multiply) + max(read_cache, attend)
    return {
        "read weights, ms": 1000 * read_weights,
        "multiply, ms": 1000 * multiply,
        "attention, ms": 1000 * max(read_cache, attend),
        "predicted, ms": 1000 * step,
    }


def describe_model(llm: LLM) -> Model:
    runner = llm.engine.worker.runner
    shape = llm.engine.worker.model_config
    head_width = shape.num_heads * shape.head_dim
    kv_width = shape.num_kv_heads * shape.head_dim
    in_attention = 2 * shape.hidden_size * (head_width + kv_width)  # q and o; k and v
    in_mlp = 3 * shape.hidden_size * shape.intermediate_size  # gate, up and down
    in_output_layer = shape.hidden_size * shape.vocab_size
    num_weights = shape.num_layers * (in_attention + in_mlp) + in_output_layer

    weight_bytes = runner.weights.nbytes
    if not shape.tied_embeddings:  # a step reads only a few rows of the embedding
        weight_bytes -= runner.decoder.embedding.nbytes
    return Model(
        weight_bytes=weight_bytes,
        flop_per_token=2 * num_weights,  # a multiplication and an addition
        kv_bytes_per_token=shape.num_layers * 2 * kv_width * runner.dtype.itemsize,
        flop_per_cached_token=shape.num_layers * 4 * head_width,  # with its key and its value
    )


def measure_machine(llm: LLM) -> Machine:
    """Call this while the engine sleeps, since a GPU's cache leaves no room for these tensors."""
    runner = llm.engine.worker.runner
    on_a_gpu = runner.device.type == "cuda"
    # Far larger than any cache of the processor's own, so that it has to come from memory.
    table = torch.ones(2**16, 4096, device=runner.device)
    vector = torch.ones(4096, device=runner.device)
    size = 8192 if on_a_gpu else 2048
    matrix = torch.randn(size, size, dtype=runner.dtype, device=runner.device)
    # item() waits for a GPU to finish.
    by_product = fastest_seconds(lambda: (table @ vector)[0].item())
    by_sum = fastest_seconds(lambda: table.sum().item())
    read = min(by_product, by_sum)  # which of the two PyTorch does well depends on the processor
    multiply = fastest_seconds(lambda: (matrix @ matrix)[0, 0].item())
    return Machine(bandwidth=table.nbytes / read, speed=2 * size**3 / multiply)


def fastest_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def sizes_that_fit(llm: LLM, prompt_length: int) -> list[int]:
    """Those of BATCH_SIZES for which the cache has enough blocks."""
    config = llm.engine.config
    sizes = []
    for size in BATCH_SIZES:
        # The first request decodes while the others' prompts are computed, and while we measure.
        prompt_steps = math.ceil(size * prompt_length / (config.token_budget - size))
        longest = prompt_length + prompt_steps + 16
        if size * math.ceil(longest / config.block_size) <= llm.stats().total_blocks:
            sizes.append(size)
    if not sizes:
        raise ValueError("The cache cannot hold one request. Lower --prompt-length.")
    return sizes


class Batch:
    """Requests that are all past their prompts, and that decode until they are aborted."""

    def __init__(self, llm: LLM, size: int, prompt_length: int) -> None:
        self.llm = llm
        self.engine = llm.engine
        self.size = size
        self.cached_tokens = 0
        params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, detokenize=False)
        tokens = random.Random(0)
        for i in range(size):
            prompt = tokens.choices(range(100, 10_000), k=prompt_length)
            self.engine.add_request(str(i), prompt, params)
        decoding = 0
        while decoding < size:
            decoding = self.step()

    def step(self) -> int:
        """Returns how many requests got a token."""
        results = [result for result in self.engine.step() if not result.finished]
        if self.llm.stats().preemptions or not self.engine.has_unfinished_requests():
            raise ValueError(f"The cache cannot hold {self.size} requests. Lower --prompt-length.")
        self.cached_tokens = 0
        for result in results:
            self.cached_tokens += len(result.prompt_token_ids) + len(result.outputs[0].token_ids)
        return len(results)

    def shrink_to(self, size: int) -> None:
        for i in range(size, self.size):
            self.engine.abort_request(str(i))
        self.size = size
        self.step()


def make_row(machine: Machine, model: Model, batch: Batch, seconds: float) -> Row:
    row: Row = {"batch": batch.size, "cached tokens": batch.cached_tokens}
    row |= predict(machine, model, batch.size, batch.cached_tokens)
    row["measured, ms"] = 1000 * seconds
    row["tokens/s"] = batch.size / seconds
    return row


def plot(rows: list[Row], path: str) -> None:
    from matplotlib.figure import Figure

    def column(name: str) -> list[float]:
        return [row[name] for row in rows]

    sizes = column("batch")
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    times, rates = figure.subplots(1, 2)
    for name, style in ("read weights", "--"), ("multiply", ":"), ("attention", "-."):
        times.plot(sizes, column(f"{name}, ms"), style, color="grey", label=name)
    for name, style in ("predicted", "-"), ("measured", "o"):
        step_times = column(f"{name}, ms")
        times.plot(sizes, step_times, style, label=name)
        rates.plot(sizes, [1000 * size / ms for size, ms in zip(sizes, step_times)], style)
    for axes, unit in (times, "ms for a step"), (rates, "tokens per second"):
        axes.set(xscale="log", xlabel="requests in the batch", ylabel=unit)
        axes.set_xticks(sizes, labels=sizes)
        axes.set_xticks([], minor=True)
    times.set_yscale("log")
    times.yaxis.set_major_formatter("{x:,g}")
    times.set_ylim(bottom=min(column("read weights, ms")) / 4)
    rates.set_ylim(bottom=0)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Predict and measure the time of a decode step.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-length", type=int, default=64, help="tokens in each prompt")
    parser.add_argument("--plot", metavar="FILE", help="draw the table, as SVG or PNG")
    args = parser.parse_args()

    with LLM(args.model, max_num_seqs=BATCH_SIZES[0]) as llm:
        model = describe_model(llm)
        llm.sleep()
        machine = measure_machine(llm)
        llm.wake_up()
        print(f"{machine.bandwidth / 1e9:,.0f} GB/s and {machine.speed / 1e9:,.0f} GFLOP/s")
        print(model)
        sizes = sizes_that_fit(llm, args.prompt_length)
        batch = Batch(llm, sizes[0], args.prompt_length)
        rows = []
        for size in sizes:
            batch.shrink_to(size)
            rows.append(make_row(machine, model, batch, seconds=fastest_seconds(batch.step)))

    print("".join(f"{name:>18}" for name in rows[0]))
    for row in reversed(rows):
        print("".join(f"{round(value, 2):18,}" for value in row.values()))
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
