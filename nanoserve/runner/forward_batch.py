"""The third form of a batch: device tensors for one forward pass. The ModelRunner owns it.

Nothing here belongs to one request. The model sees flat tensors, so its cost on the host is the
same for one request as for 256, and a CUDA graph can replay it. A feature that no request in the
step uses is None.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

DTYPES = {np.dtype(name): getattr(torch, name) for name in ("uint8", "int32", "int64", "float32")}


@dataclass(frozen=True)
class ForwardBatch:
    # For the model. The sequences' tokens are laid end to end, with no padding.
    token_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]
    slots: Tensor  # [num_tokens]: where in the cache each token's K and V go
    query_starts: Tensor  # [num_seqs + 1]: where each sequence begins among the tokens
    seq_lens: Tensor  # [num_seqs]: cached tokens plus this step's
    block_table: Tensor  # [num_seqs, most blocks]
    max_query_len: int

    # For the sampler. A logits row is a token whose successor is wanted: a sequence's last known
    # token and each of its drafts. A prompt's earlier chunks have none.
    logits_indices: Tensor  # [num_rows]: which tokens those are
    temperature: Tensor  # [num_rows]
    min_p: Tensor  # [num_rows]
    top_k: Tensor  # [num_rows]
    top_p: Tensor  # [num_rows]
    noise_keys: Tensor  # [num_rows]

    lora_slots: Tensor | None = None  # [num_tokens]: -1 for the base model
    mask_rows: Tensor | None = None  # [num_masked]
    masks: Tensor | None = None  # [num_masked, vocab_size / 8]: a set bit allows its token
    bias_indices: Tensor | None = None  # [num_biases]: row * vocab_size + token
    biases: Tensor | None = None  # [num_biases]
    penalty_rows: Tensor | None = None  # [num_penalised]
    penalties: Tensor | None = None  # [num_penalised, 3]: repetition, presence, frequency
    history: Tensor | None = None  # [num_penalised, longest]: the tokens so far, then filler
    output_spans: Tensor | None = None  # [num_penalised, 2]: the generated part of the history
    logprob_rows: Tensor | None = None  # [num_wanted]

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], device: torch.device) -> "ForwardBatch":
        """Upload the arrays, named as the fields are, in one copy that the host need not await."""
        # Each starts on a 16-byte boundary. Triton compiles a new variant for one that does not.
        starts = [0, *accumulate(-(-array.nbytes // 16) * 16 for array in arrays.values())]
        packed = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
        host = packed.numpy()
        for start, array in zip(starts, arrays.values()):
            np.ndarray(array.shape, array.dtype, host, start)[...] = array
        packed = packed.to(device, non_blocking=True)
        typed = {key: packed.view(dtype) for key, dtype in DTYPES.items()}
        tensors = {}
        for start, (name, array) in zip(starts, arrays.items()):
            layout = array.shape, (*array.shape[1:], 1)  # the strides of a vector or of a matrix
            tensors[name] = typed[array.dtype].as_strided(*layout, start // array.itemsize)
        bounds = arrays["query_starts"]
        return cls(**tensors, max_query_len=int((bounds[1:] - bounds[:-1]).max()))
