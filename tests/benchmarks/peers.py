"""Each engine as a function from a workload to its figures. All decode greedily."""

import itertools
import json
import os
import time
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file

from nanoserve import LLM
from nanoserve.loading.hub import locate
from tests.benchmarks import harness


def start(name, model, scratch):
    engines = {"nanoserve": nanoserve, "transformers": transformers}
    run = engines[name](model) if name in engines else llama_cpp(model, scratch)
    run([([11, 12, 13], 4)])
    return lambda work: run(work) | {"peak MiB": harness.mebibytes("VmHWM")}


def nanoserve(model):
    return partial(harness.generate, LLM(model, device="cpu"))


def transformers(model):
    from transformers import AutoModelForCausalLM

    return partial(
        padded_generate, AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    )


def padded_generate(model, work, batch_size=256):
    """`generate` on left-padded batches, which is what a user writes first."""
    start, times = time.perf_counter(), []
    for first in range(0, len(work), batch_size):
        prompts, lengths = zip(*work[first : first + batch_size])
        rows = [torch.tensor(prompt) for prompt in prompts]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, 0, "left").to(model.device)
        model.generate(
            ids,
            attention_mask=ids != 0,
            do_sample=False,
            pad_token_id=0,
            min_new_tokens=max(lengths),
            max_new_tokens=max(lengths),
            logits_processor=[lambda _, scores: times.append(time.perf_counter()) or scores],
        ).tolist()
    return harness.figures(work, start, times[0])


def llama_cpp(model, scratch):
    """F16 weights, all requests in one batch, and a common prefix computed once."""
    import llama_cpp as api

    write_gguf(model, path := os.path.join(scratch, "model.gguf"))
    api.llama_backend_init()
    weights = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
    vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(weights))
    settings = api.llama_context_default_params()
    settings.n_ctx = settings.n_batch = 8192
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    settings.n_seq_max, settings.kv_unified = 32, True
    context, batch = api.llama_init_from_model(weights, settings), api.llama_batch_init(8192, 0, 1)
    cache = api.llama_get_memory(context)

    def feed(spans):
        """Spans are {sequence: (first position, tokens)}. Returns each sequence's next token."""
        ends, batch.n_tokens = {}, 0
        for seq, (first, tokens) in spans.items():
            for position, token in enumerate(tokens, first):
                i = ends[seq] = batch.n_tokens
                batch.token[i], batch.pos[i], batch.seq_id[i][0] = token, position, seq
                batch.n_seq_id[i], batch.logits[i], batch.n_tokens = 1, False, i + 1
            batch.logits[ends[seq]] = True
        assert api.llama_decode(context, batch) == 0
        rows = {seq: api.llama_get_logits_ith(context, i) for seq, i in ends.items()}
        return {
            s: int(np.ctypeslib.as_array(row, [vocab_size]).argmax()) for s, row in rows.items()
        }

    def run(work):
        start, times = time.perf_counter(), []
        prefix = os.path.commonprefix([prompt[:-1] for prompt, _ in work]) if work[1:] else []
        if prefix:
            feed({0: (0, prefix)})
            for seq in range(1, len(work)):
                api.llama_memory_seq_cp(cache, 0, seq, -1, -1)
        spans = {seq: (len(prefix), prompt[len(prefix) :]) for seq, (prompt, _) in enumerate(work)}
        for made in itertools.count(1):
            for seq, token in feed(spans).items():
                spans[seq] = len(work[seq][0]) + made - 1, [token]
                if made == work[seq][1]:
                    api.llama_memory_seq_rm(cache, seq, -1, -1)
                    del spans[seq]
            times.append(time.perf_counter())
            if not spans:
                return harness.figures(work, start, times[0])

    return run


def write_gguf(model, path):
    """A Llama checkpoint in llama.cpp's format. Prompts are token ids, so it has no tokenizer."""
    import gguf

    folder = locate(model, ["config.json", "model.safetensors"])
    config, writer = (
        json.loads((folder / "config.json").read_text()),
        gguf.GGUFWriter(path, "llama"),
    )
    for field, key in {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "block_count": "num_hidden_layers",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
    }.items():
        getattr(writer, f"add_{field}")(config[key])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_tokenizer_model("none")
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs up neighbours
            tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
        tensor = tensor.to(torch.float16 if tensor.ndim == 2 else torch.float32)
        writer.add_tensor(names.get_name(name.removesuffix(".weight")) + ".weight", tensor.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
