"""One device, shared by a trainer and the engine: sample, sleep, train, load the weights, wake.

    python docs/examples/train_and_sample.py

It teaches the model to be brief, by training on the shortest of its own answers. It needs
transformers, which the `test` extra installs, and about 4 GB of memory.
"""

import torch
from transformers import AutoModelForCausalLM

from nanoserve import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What colour is grass?"}]


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-5)
    with LLM(MODEL, device="cpu") as llm:
        for turn in range(4):
            (result,) = llm.chat(QUESTION, SamplingParams(n=8, max_tokens=32), use_tqdm=False)
            best = min(result.outputs, key=lambda sample: len(sample.token_ids))
            mean = sum(len(sample.token_ids) for sample in result.outputs) / len(result.outputs)
            print(f"turn {turn}: {mean:4.1f} tokens on average; the shortest is {best.text!r}")

            llm.sleep(level=2)  # the engine's weights are about to be out of date anyway
            ids = torch.tensor([result.prompt_token_ids + best.token_ids])
            labels = ids.clone()
            labels[:, : len(result.prompt_token_ids)] = -100  # learn the answer, not the question
            model(ids, labels=labels).loss.backward()
            optimiser.step()
            optimiser.zero_grad()

            llm.wake_up(tags=["weights"])
            llm.reload_weights(model.named_parameters())
            llm.wake_up(tags=["kv_cache"])  # last: on a GPU the trainer would be moved off first


if __name__ == "__main__":
    main()
