"""Stage 1: the decoder's forward pass. See docs/stages/1-decoder.md."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from nanoserve.kernels import reference
from nanoserve.runner import lora, model_runner
from nanoserve.runner.forward_batch import ForwardBatch, PromptEmbeds
from tests import tiny
from tests.stages.checks import call, expect_close, expect_tensor, given, random_tensor, require
from tests.stages.workers import loaded_worker

PROMPT = [5, 80, 17, 300, 5]
BLOCK_SIZE = 16


@pytest.fixture(autouse=True)
def quietly():
    from transformers.utils import logging

    logging.disable_progress_bar()
    with torch.inference_mode():
        yield
    logging.enable_progress_bar()


def batch_of(prompts):
    """Whole prompts, laid end to end. Prompt i has block i."""
    lengths = torch.tensor([len(prompt) for prompt in prompts], dtype=torch.int32)
    positions = torch.cat([torch.arange(length) for length in lengths])
    blocks = torch.arange(len(prompts), dtype=torch.int32)
    return ForwardBatch(
        token_ids=torch.tensor(sum(prompts, []), dtype=torch.int32),
        positions=positions,
        slot_mapping=blocks.repeat_interleave(lengths) * BLOCK_SIZE + positions,
        query_starts=F.pad(lengths.cumsum(0), (1, 0)).int(),
        seq_lens=lengths,
        block_table=blocks[:, None],
        max_query_len=int(lengths.max()),
        num_prompts=0,
        logits_indices=lengths.cumsum(0) - 1,
        sampling=None,
    )


def forward(runner, batch):
    given(f"forward(batch, cache), with batch.token_ids = {batch.token_ids.tolist()}")
    return runner.decoder.forward(batch, runner.cache)


def hidden_states(model, prompt):
    return model.model(torch.tensor([prompt])).last_hidden_state[0]


def check_forward(folder, model=None, prompts=(PROMPT,)):
    model = model or tiny.reference(folder)
    runner = loaded_worker(folder, num_blocks=len(prompts)).runner
    expected = torch.cat([hidden_states(model, prompt) for prompt in prompts])
    got = forward(runner, batch_of(list(prompts)))
    expect_close("the hidden states, against transformers", expected, got)


def check_without(folder, tmp_path, *zeroed):
    """A projection whose weights are 0 takes its half of each layer out of the result."""
    model = tiny.reference(folder)
    for name, weight in model.named_parameters():
        if any(part in name for part in zeroed):
            weight.zero_()
    model.save_pretrained(tmp_path)
    check_forward(tmp_path, model)


def test_embed():
    """Each token gets its own row of the table."""
    table = torch.tensor([[0.0, 1], [2, 3], [4, 5]])
    got = call(reference.embed, torch.tensor([2, 0, 2], dtype=torch.int32), table)
    expect_close("the result", [[4, 5], [0, 1], [4, 5]], got)


def test_linear():
    """A weight is [out_features, in_features]."""
    weight = torch.tensor([[1.0, 0], [0, 1], [10, 100]])
    got = call(reference.linear, torch.tensor([[1.0, 2], [3, 4]]), weight)
    expect_close("the result", [[1, 2, 210], [3, 4, 430]], got)


def test_rms_norm():
    """Each row is divided by its own root mean square, and then multiplied by the weight."""
    x = torch.tensor([[1.0, 7], [-2, 2]])
    got = call(reference.rms_norm, x, torch.tensor([1.0, 10]), 0.0)
    expect_close("the result", [[0.2, 14], [-1, 10]], got)


def test_rms_norm_with_eps():
    """eps is added to the mean square, before the root is taken."""
    got = call(reference.rms_norm, torch.tensor([[3.0, 3], [0, 0]]), torch.ones(2), 16.0)
    expect_close("the result", [[0.6, 0.6], [0, 0]], got)


def test_rms_norm_of_heads():
    """The norm works along the last dimension, however many there are."""
    x, weight = random_tensor(3, 4, 8), random_tensor(8, seed=1)
    expected = F.rms_norm(x, [8], weight, eps=1e-6)
    expect_close("the result", expected, call(reference.rms_norm, x, weight, 1e-6))


def test_rms_norm_in_fp16():
    """fp16 ends at 65,504, so the squares must be taken in fp32."""
    x = torch.tensor([[100, 700]], dtype=torch.float16)
    got = call(reference.rms_norm, x, torch.ones(2, dtype=torch.float16), 0.0)
    expect_close("the result", [[0.2, 1.4]], got, tolerance=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_add_rms_norm(dtype):
    """It returns the norm of x + residual, and then that sum itself, both in the dtype of x."""
    x, residual, weight = torch.tensor([[[0, 3]], [[1, 4]], [[1, 10]]], dtype=dtype)
    got = call(reference.add_rms_norm, x, residual, weight[0], 0.0)
    require(isinstance(got, tuple), "the result", "a pair", f"a {type(got).__name__}")
    expect_close("the first result", [[0.2, 14]], got[0], tolerance=1e-3)
    expect_close("the second result", [[1, 7]], got[1])
    expect_tensor("the first result", got[0], dtype)
    expect_tensor("the second result", got[1], dtype)


def test_silu_and_mul():
    """The first half of each row is the gate, and the second half is what it multiplies."""
    got = call(reference.silu_and_mul, torch.tensor([[0.0, 1, 5, 10], [-1, 20, 10, 2]]))
    expect_close("the result", [[0, 7.3106], [-2.6894, 40]], got)


def test_forward_through_layers_that_add_nothing(folder, tmp_path):
    """Here attention and the MLP give 0, so the result is the final norm of the embeddings."""
    check_without(folder, tmp_path, "o_proj", "down_proj")


def test_forward_through_the_mlps_alone(folder, tmp_path):
    """Here attention gives 0. So look at mlp_norm, gate_up, down and the residual."""
    check_without(folder, tmp_path, "o_proj")


def test_forward_through_attention_alone(folder, tmp_path):
    """Here the MLP gives 0. So look at attention_norm, qkv, the two attention kernels, and out."""
    check_without(folder, tmp_path, "down_proj")


def test_forward(folder):
    """Each half of a layer reads the sum of the embedding and of all the halves before it."""
    check_forward(folder)


def test_forward_of_several_prompts(folder):
    """Prompts that lie end to end get what each would get alone."""
    check_forward(folder, prompts=[PROMPT, [9], [200, 7, 7]])


def test_forward_of_one_more_token(folder):
    """Each layer has its own pair of tensors in the cache, which the next pass reads."""
    runner = loaded_worker(folder).runner
    forward(runner, batch_of([PROMPT[:-1]]))
    whole = batch_of([PROMPT])
    last_token = replace(
        whole,
        token_ids=whole.token_ids[-1:],
        positions=whole.positions[-1:],
        slot_mapping=whole.slot_mapping[-1:],
        query_starts=torch.tensor([0, 1], dtype=torch.int32),
        max_query_len=1,
    )
    expected = hidden_states(tiny.reference(folder), PROMPT)[-1:]
    expect_close("the hidden state, against transformers", expected, forward(runner, last_token))


def test_forward_of_qwen3(tmp_path):
    """Qwen3 has a qk_norm. This one also has a large norm_eps, and heads of another size."""
    check_forward(tiny.save_model(tmp_path, "qwen3", rms_norm_eps=0.01, head_dim=8))


def test_forward_of_qwen2(tmp_path):
    """Qwen2 has biases, which a Linear adds when it is called."""
    check_forward(tiny.save_model(tmp_path, "qwen2"))


def test_compute_logits(folder):
    """The logits are lm_head's output. The final norm is a part of `forward`, and not of this."""
    decoder = loaded_worker(folder).runner.decoder
    hidden = random_tensor(3, tiny.SHAPE["hidden_size"])
    expected = tiny.reference(folder).lm_head(hidden)
    expect_close("the logits", expected, call(decoder.compute_logits, hidden))


def test_logits_are_fp32(folder):
    """The sampler works in fp32, whatever the model's dtype is."""
    runner = loaded_worker(folder, dtype="bfloat16").runner
    hidden = forward(runner, batch_of([PROMPT]))
    expect_tensor("the hidden states", hidden, torch.bfloat16)
    expect_tensor("the logits", call(runner.decoder.compute_logits, hidden), torch.float32)


def test_the_back_end_is_used(folder, monkeypatch):
    """Call the kernels through self.kernels, so that your decoder runs on every back end."""
    called = set()

    def noted(name):
        def kernel(*args, **named):
            called.add(name)
            return getattr(reference, name)(*args, **named)

        return kernel

    names = "embed", "add_rms_norm", "rope_and_write_kv", "paged_attention", "silu_and_mul"
    backend = SimpleNamespace(**vars(reference) | {name: noted(name) for name in names})
    monkeypatch.setattr(model_runner, "load_backend", lambda *_: backend)
    check_forward(folder)
    missed = [name for name in names if name not in called]
    require(not missed, "the kernels of self.kernels that were never called", "none", missed)


def test_lora_slots_reach_every_linear(folder, monkeypatch):
    """All four Linears of each layer are called with step.lora_slots as their second argument."""
    worker = loaded_worker(folder, enable_lora=True)
    projections = worker.runner.weights.projections
    lora.allocate_slots(projections, worker.config)
    adapted = []
    monkeypatch.setattr(reference, "add_lora", lambda y, x, a, b, slots: adapted.append(id(a)))
    batch = replace(batch_of([PROMPT]), lora_slots=torch.zeros(len(PROMPT), dtype=torch.int32))
    forward(worker.runner, batch)
    missed = [min(linear.shapes) for linear in projections if id(linear.lora[0]) not in adapted]
    require(not missed, "the Linears that got no lora_slots", "none", missed)


def test_prompt_embeds(folder):
    """A token in prompt_embeds.indices takes its row from prompt_embeds.values."""
    model = tiny.reference(folder)
    embeds = PromptEmbeds(indices=torch.tensor([1, 3]), values=random_tensor(2, 64))
    rows = model.model.embed_tokens(torch.tensor(PROMPT)).index_copy(0, *vars(embeds).values())
    given("batch.prompt_embeds.indices = [1, 3]")
    got = forward(loaded_worker(folder).runner, replace(batch_of([PROMPT]), prompt_embeds=embeds))
    expected = model.model(inputs_embeds=rows[None]).last_hidden_state[0]
    expect_close("the hidden states, against transformers", expected, got)
