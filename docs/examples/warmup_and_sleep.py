"""Warm-up without the sampler, and with it. Then memory through sleep and wake.

    python docs/examples/warmup_and_sleep.py

The weights are made up, so nothing is downloaded.
"""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

from nanoserve import LLM, SamplingParams
from nanoserve.worker import memory, warmup

MODEL = {
    "model_type": "llama",
    "vocab_size": 100_000,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
OPTIONS = {"max_num_seqs": 128, "max_model_len": 64, "gpu_memory_utilization": 0.125}
PROMPTS = [[i, i + 1] for i in range(128)]
HEAVY = SamplingParams(top_p=0.9, logprobs=5, repetition_penalty=1.2, max_tokens=2)
MIB = 2**20


def start(folder: str) -> LLM:
    return LLM(folder, device="cpu", load_format="dummy", **OPTIONS)


def load_test(title: str, folder: str) -> None:
    """Let the CPU play a device with 512 MiB free, and see whether a full batch fits."""
    with (
        patch.object(warmup, "FULL_SIZE_ON_CPU", True),
        start(folder) as llm,
    ):  # warm up as a GPU does
        runner = llm.engine.worker.runner
        room = OPTIONS["gpu_memory_utilization"] * memory.CPU_MEMORY / MIB
        cache = llm.stats().total_blocks * runner.block_bytes / MIB
        peak = memory.peak_of(lambda: llm.generate(PROMPTS, HEAVY, use_tqdm=False), runner.device)
    total = cache + peak / MIB
    verdict = "fits" if total <= room else "OUT OF MEMORY on a GPU"
    print(f"{title}\n  KV cache {cache:.0f} MiB + a step's peak {peak / MIB:.0f} MiB", end="")
    print(f" = {total:.0f} of {room:.0f} MiB: {verdict}\n")


def show(stage: str, llm: LLM) -> None:
    runner, status = llm.engine.worker.runner, Path("/proc/self/status")
    weights = sum(w.nbytes for w in runner.weights.all if not w.missing) / MIB
    cache = sum(tensor.nbytes for layer in runner.cache for tensor in layer) / MIB
    line = f"  {stage:26}{weights:9.0f}{cache:10.0f}"
    if status.exists():  # Linux
        line += f"{int(status.read_text().split('VmRSS:')[1].split()[0]) / 1024:10.0f}"
    print(line)


def sleep_and_wake(folder: str) -> None:
    print(f"{'Sleep and wake, in MiB':28}{'weights':>9}{'KV cache':>10}{'resident':>10}")
    with start(folder) as llm:
        llm.generate([[i] * 60 for i in range(128)], HEAVY, use_tqdm=False)
        show("after a batch", llm)
        llm.sleep(level=1)  # on a CPU the weights are in host memory already
        show("sleep(level=1)", llm)
        llm.sleep(level=2)
        show("sleep(level=2)", llm)
        llm.wake_up(tags=["weights"])
        llm.reload_weights()
        show("weights woken and loaded", llm)
        llm.wake_up(tags=["kv_cache"])  # its pages become resident only as they are written
        show("KV cache woken", llm)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        with patch.object(warmup, "run_sampler", lambda worker: None):
            load_test("Broken: warm-up runs the model alone", folder)
        load_test("Fixed: warm-up runs the sampler too", folder)
        sleep_and_wake(folder)
