"""Lab 5: a Triton kernel for LoRA. Add kernels/lora.py, and import it in triton_backend.py."""

import torch
from peft import PeftModel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests import tiny

pytestmark = tiny.needs_triton
SLOTS = 8


def engine(folder):
    return tiny.engine(folder, backend="triton", enable_lora=True, max_loras=SLOTS)


class TorchReads(TorchDispatchMode):
    """Notes the size of each part of `tensors` that a PyTorch operator computes with."""

    def __init__(self, tensors):
        super().__init__()
        self.storages, self.sizes = {t.untyped_storage().data_ptr() for t in tensors}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for arg in () if func.is_view else filter(torch.is_tensor, tree_leaves(args)):
            if arg.untyped_storage().data_ptr() in self.storages:
                self.sizes.append(arg.nbytes)
        return func(*args, **kwargs or {})


def test_a_mixed_batch_equals_peft(folder, adapters):
    llm, loras = engine(folder), [adapters[0], None, adapters[1], adapters[2]]
    prompts, seen = [tiny.prompt(2 + i, i) for i in range(4)], tiny.record_logits(llm)
    outputs = tiny.tokens(llm, prompts, tiny.greedy(2), loras)
    for row, (lora, prompt, output) in enumerate(zip(loras, prompts, outputs)):
        model = tiny.reference(folder)
        model = PeftModel.from_pretrained(model, lora.lora_path) if lora else model
        with torch.no_grad():
            expected = model(torch.tensor([prompt + output[:1]])).logits[0, -2:]
        torch.testing.assert_close(torch.stack(seen)[:, row], expected, atol=1e-4, rtol=0)


def test_bytes_loaded(folder, adapters, score, monkeypatch):
    from tests.kernels.triton_internals import count_loads, intercept_launches

    def unwatched(launch, kernel, args, kwargs):
        with _disable_current_modes():  # the interpreter's own copies are not the kernel's loads
            launch(kernel, *args, **kwargs)

    llm = engine(folder)
    for i, lora in enumerate([adapters[0], None, adapters[1]]):
        llm.engine.add_request(str(i), [5, 6], tiny.greedy(2), lora_request=lora)
    llm.engine.step()
    stacks = [t for linear in llm.engine.worker.runner.weights.projections for t in linear.lora]
    by_triton, by_torch = count_loads(monkeypatch, stacks), TorchReads(stacks)
    intercept_launches(monkeypatch, unwatched)

    def decode():
        with by_torch:
            llm.engine.step()
        return sum(by_triton) + sum(by_torch.sizes)

    two_slots = 2 * sum(stack.nbytes for stack in stacks) // SLOTS
    score(decode, "adapter bytes in a decode step", at_most=two_slots)
    assert by_triton and not by_torch.sizes, "only the Triton kernel should read the adapters"
