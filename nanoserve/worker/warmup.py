"""Warm-up: meet the worst step now, and give the KV cache only the memory that is left.

The worst step includes the sampler. Its tensors are [logits rows, vocab_size] in fp32, several at
once, and often outweigh the model's activations. Measure the model alone, and they first appear
under load, when the cache has taken their place.

Dummy batches go down the real path, as ModelWorkerBatches. The scheduler never sees them, so they
leave no trace in the prefix cache or the statistics.
"""

from dataclasses import replace

import torch

from nanoserve.loading.adapters import allocate_slots
from nanoserve.options.engine_config import log
from nanoserve.options.sampling_params import MAX_TOKEN_LIST, SamplingParams
from nanoserve.runner import cuda_graphs
from nanoserve.runner.forward_batch import ForwardBatch
from nanoserve.worker import memory
from nanoserve.worker.model_worker_batch import ModelWorkerBatch, NewRequest
from nanoserve.worker.tp_worker import TpModelWorker

GRAPH_MARGIN = 512 * 2**20  # bytes kept for CUDA graphs and for the allocator's rounding
FULL_SIZE_ON_CPU = False  # tests and lectures set this, to see what a GPU would do


def start(worker: TpModelWorker) -> None:
    runner = worker.runner
    with worker.on_device(), memory.advice_on_failure():
        place_weights(worker)
        runner.load_weights()

        # 1. Measure. Every dummy request uses block 0, so one block is cache enough.
        runner.allocate_cache(1)
        activations = memory.peak_of(lambda: run_model(worker), runner.device)
        sampler = memory.peak_of(lambda: run_sampler(worker), runner.device)
        memory.empty_cache(runner.device)

        # 2. The cache gets what is left.
        size_cache(worker, activations, sampler)
        runner.allocate_cache(worker.num_blocks)

        # 3. Nothing may compile or be captured in the middle of a run.
        compile_kernels(worker)
        capture_graphs(worker)

        # 4. Last, since capturing empties the allocator's cache. From here on nothing empties it,
        # so the process keeps hold of the memory that the sampler will need.
        run_sampler(worker)
    worker.asleep.clear()


def place_weights(worker: TpModelWorker) -> None:
    config, weights = worker.config, worker.runner.weights
    for weight in weights.all:
        weight.move(weights.device)
    if config.enable_lora:
        allocate_slots(weights, config.max_loras, config.max_lora_rank)


def run_model(worker: TpModelWorker) -> None:
    """The largest step: the whole token budget, over as many requests as there can be."""
    num_seqs, num_tokens = limits(worker)
    lengths = [min(n, worker.max_length) for n in share_out(num_tokens, num_seqs)]
    batch = dummy_batch(worker, lengths, SamplingParams())
    worker.runner.forward(batch).index_select(0, batch.logits_indices)  # the sampler's input


def run_sampler(worker: TpModelWorker) -> None:
    """The sampler at its worst: every logits row that a step can have, with every feature on."""
    runner, (num_seqs, num_tokens) = worker.runner, limits(worker)
    rows_each = min(1 + worker.config.num_drafts, worker.max_length)
    rows = share_out(min(num_tokens, num_seqs * rows_each), num_seqs)
    params = SamplingParams(top_k=2, top_p=0.9, min_p=0.01, logprobs=1, repetition_penalty=1.1)
    # Each row can carry a full logit_bias and as many tokens again that min_tokens bans.
    most = 2 * MAX_TOKEN_LIST + len(worker.model.eos_token_ids)
    params.logit_bias = {token: token / most for token in range(worker.model.vocab_size)[:most]}
    batch = dummy_batch(worker, rows, params, as_drafts=True)
    # Penalties read a row's whole history. One of full length is quicker made here than sent.
    batch = replace(batch, history=batch.token_ids.new_zeros(sum(rows), worker.max_length))
    shape = sum(rows), worker.model.hidden_size
    runner.sample(torch.zeros(shape, dtype=runner.dtype, device=runner.device), batch)


def size_cache(worker: TpModelWorker, activations: int, sampler: int) -> None:
    config, runner = worker.config, worker.runner
    weights = sum(weight.nbytes for weight in runner.weights.all)
    weights += sum(s.nbytes for linear in runner.weights.projections for s in linear.lora or ())
    margin = GRAPH_MARGIN if runner.device.type == "cuda" else 0
    room = memory.available(runner.device, config.gpu_memory_utilization, weights)
    left = room - activations - sampler - margin
    num_blocks = config.num_kv_blocks or max(0, left // runner.block_bytes)
    if config.tensor_parallel_size > 1:  # block ids are shared, so the poorest rank decides
        agreed = torch.tensor(num_blocks, device=runner.device)
        torch.distributed.all_reduce(agreed, torch.distributed.ReduceOp.MIN)
        num_blocks = int(agreed)

    num_tokens = num_blocks * config.block_size
    sizes = {"weights": weights, "activations": activations, "logits and sampler": sampler}
    sizes |= {"margin for graphs": margin, "KV cache": num_blocks * runner.block_bytes}
    table = "\n".join(f"  {name:20}{size / 2**20:10,.1f} MiB" for name, size in sizes.items())
    table += f" = {num_tokens:,} tokens"
    if num_tokens < (needed := config.max_model_len or 2):
        raise ValueError(
            f"The KV cache holds too little for a request of {needed:,} tokens. Lower "
            "max_model_len, max_num_seqs or max_num_batched_tokens, or raise "
            f"{'num_kv_blocks' if config.num_kv_blocks else 'gpu_memory_utilization'}, or close() "
            f"another LLM on this device.\n{table}"
        )
    log.info("Memory on %s:\n%s", runner.device, table)
    # One request alone always fits, so preemption always makes progress.
    worker.num_blocks, worker.max_length = num_blocks, min(worker.max_length, num_tokens)


def compile_kernels(worker: TpModelWorker) -> None:
    """Attention has three variants: a prompt's, split decode and, with many requests, unsplit.

    That is in Triton. Numba's kernels have one each, and `load_backend` has compiled them already.
    """
    if worker.config.backend == "triton" and is_full_size(worker):
        num_seqs, num_tokens = limits(worker)
        for lengths in [min(num_tokens, worker.max_length, 128)], [1], [1] * num_seqs:
            worker.runner.forward(dummy_batch(worker, lengths, SamplingParams()))


def capture_graphs(worker: TpModelWorker) -> None:
    config, runner = worker.config, worker.runner
    # The reference reads lengths on the host, which a graph cannot do. And NCCL cannot shut down
    # while a graph holds its all-reduces, so a dead rank would leave the others hanging.
    possible = config.backend == "triton" and config.tensor_parallel_size == 1
    if possible and not config.enforce_eager and cuda_graphs.can_capture(runner.device):
        ones = [1] * cuda_graphs.buckets(worker.max_num_seqs)[-1]
        largest = dummy_batch(worker, ones, SamplingParams())
        runner.graphs = cuda_graphs.DecodeGraphs(runner.forward, largest)


def is_full_size(worker: TpModelWorker) -> bool:
    """A CPU has no fixed memory to fill, so it is spared the wait."""
    return worker.runner.device.type != "cpu" or FULL_SIZE_ON_CPU


def limits(worker: TpModelWorker) -> tuple[int, int]:
    """The most requests and tokens in a dummy step."""
    num_seqs, num_tokens = worker.max_num_seqs, worker.config.token_budget
    return (num_seqs, num_tokens) if is_full_size(worker) else (min(num_seqs, 2),) * 2


def share_out(total: int, count: int) -> list[int]:
    return [(total + i) // count for i in range(count)]


def dummy_batch(
    worker: TpModelWorker, lengths: list[int], params: SamplingParams, as_drafts: bool = False
) -> ForwardBatch:
    """Request i computes lengths[i] tokens: a prompt, or one token and its drafts."""
    ids = list(range(len(lengths)))
    drafts = {i: [0] * (lengths[i] - 1) for i in ids if as_drafts}
    mask = b"\xff" * (4 * -(-worker.model.vocab_size // 32))
    # An empty slot is a dummy adapter. Without one, LoRA's products would go unmeasured.
    lora_slot = 0 if worker.config.enable_lora else -1
    batch = ModelWorkerBatch(
        request_ids=ids,
        num_computed=[0] * len(ids),
        num_scheduled=lengths,
        new_token_ids=[[0] * (lengths[i] - len(drafts.get(i, ()))) for i in ids],
        added=[NewRequest(i, params, 0, 1, lora_slot) for i in ids],
        new_block_ids=dict.fromkeys(ids, [0] * worker.input_batch.block_table.shape[1]),
        draft_token_ids=drafts,
        grammar_masks={i: [mask] * lengths[i] for i in drafts},
    )
    try:
        return worker.prepare(batch)
    finally:
        worker.clear()
