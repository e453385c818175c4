"""The tensors that every CUDA graph reads. They never move, and one copy refills them all.

A step is padded to a graph's size. A padding sequence has no tokens, and a padding token belongs to
no sequence and has -1 in the slot mapping. So padding reads and writes nothing in the KV cache.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanoserve.runner.forward_batch import ForwardBatch, SamplingSettings
from nanoserve.runner.upload import pack, unpack, upload


class StaticInputs:
    def __init__(self, largest: ForwardBatch, device: torch.device) -> None:
        """`largest` gives the sizes. It has none of the sampler's optional features."""
        self.device = device
        # The block table goes last, so that a copy can stop after the sequences that are in use.
        layout = replace(largest, block_table=largest.block_table[:0])
        table_bytes = largest.block_table.cpu().view(torch.uint8).flatten()
        self.host_bytes = torch.cat([pack(layout, pinned=False), table_bytes])
        if device.type == "cuda":
            self.host_bytes = self.host_bytes.pin_memory()
        self.device_bytes = torch.empty_like(self.host_bytes, device=device)
        self.table_start = len(self.host_bytes) - len(table_bytes)

        def views_of(buffer: Tensor) -> ForwardBatch:
            table = buffer[self.table_start :].view(torch.int32).view(largest.block_table.shape)
            return replace(unpack(buffer, like=layout), block_table=table)

        self.on_host = views_of(self.host_bytes)
        self.on_device = views_of(self.device_bytes)
        self._pad_and_send(num_tokens=0, num_seqs=0)

    def load(self, batch: ForwardBatch) -> ForwardBatch:
        """Upload a batch into the static tensors. Returns it as views of them, without padding."""
        host = self.on_host
        num_tokens = len(batch.token_ids)
        num_seqs, table_width = batch.block_table.shape
        num_logits_rows = len(batch.logits_indices)
        host.token_ids[:num_tokens] = batch.token_ids
        host.positions[:num_tokens] = batch.positions
        host.slot_mapping[:num_tokens] = batch.slot_mapping
        host.query_starts[: num_seqs + 1] = batch.query_starts
        host.seq_lens[:num_seqs] = batch.seq_lens
        host.block_table[:num_seqs, :table_width] = batch.block_table
        if host.lora_slots is not None and batch.lora_slots is not None:
            host.lora_slots[:num_tokens] = batch.lora_slots
        host.logits_indices[:num_logits_rows] = batch.logits_indices
        for name, setting in vars(batch.sampling).items():
            vars(host.sampling)[name][:num_logits_rows] = setting
        self._pad_and_send(num_tokens, num_seqs)

        settings = vars(self.on_device.sampling).items()
        return replace(
            self.first(num_tokens, num_seqs, with_lora=batch.lora_slots is not None),
            max_query_len=batch.max_query_len,
            logits_indices=self.on_device.logits_indices[:num_logits_rows],
            sampling=SamplingSettings(**{name: t[:num_logits_rows] for name, t in settings}),
            # These have no fixed size. Each that is in use takes a copy of its own.
            grammar_masks=upload(batch.grammar_masks, self.device),
            logit_bias=upload(batch.logit_bias, self.device),
            penalties=upload(batch.penalties, self.device),
            logprob_rows=upload(batch.logprob_rows, self.device),
            prompt_scoring=upload(batch.prompt_scoring, self.device),
        )

    def _pad_and_send(self, num_tokens: int, num_seqs: int) -> None:
        self.on_host.slot_mapping[num_tokens:] = -1
        self.on_host.query_starts[num_seqs:] = num_tokens
        end = self.table_start + self.on_host.block_table[:num_seqs].nbytes
        # The host waits for this copy, since the next step writes to the same host memory.
        self.device_bytes[:end].copy_(self.host_bytes[:end])

    def first(self, num_tokens: int, num_seqs: int, with_lora: bool) -> ForwardBatch:
        """The model's inputs, cut to a size."""
        static = self.on_device
        lora_slots = None
        if with_lora and static.lora_slots is not None:
            lora_slots = static.lora_slots[:num_tokens]
        return replace(
            static,
            token_ids=static.token_ids[:num_tokens],
            positions=static.positions[:num_tokens],
            slot_mapping=static.slot_mapping[:num_tokens],
            query_starts=static.query_starts[: num_seqs + 1],
            seq_lens=static.seq_lens[:num_seqs],
            block_table=static.block_table[:num_seqs],
            num_prompts=0,  # a lower bound, which has to hold in every replay
            lora_slots=lora_slots,
        )
