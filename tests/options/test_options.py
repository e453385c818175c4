"""Every bad value of an option is refused, under the option's name."""

from math import inf, nan

import pytest

from nanoserve import SamplingParams
from tests import tiny

BAD_PARAMS = {
    "n": [0, True, 1.0, 5000, None],
    "temperature": [nan, inf, -1, "0", True],
    "top_k": [-2, 1.5],
    "top_p": [0, 1.1, nan],
    "min_p": [-0.1, 2],
    "seed": [2**64, "a"],
    "max_tokens": [0, -1, True],
    "min_tokens": [-1, 17],
    "logprobs": [21, -1, True],
    "repetition_penalty": [0, inf],
    "presence_penalty": [2.5],
    "frequency_penalty": [nan],
    "ignore_eos": [1, "no"],
    "stop": ["", [3], 5, ["a"] * 65, "a" * 1025, "\udc80"],
    "stop_token_ids": [3, ["a"]],
    "logit_bias": [{"3": 1}, {3: nan}, {3: -inf}, [3]],
    "structured_outputs": [{"regex": "a"}],
    "best_of": [2],
}
BAD_OPTIONS = {
    "device": ["gpu", "cuda:99"],
    "backend": ["flash"],
    "dtype": ["int8", None],
    "seed": [1.5],
    "load_format": ["pt"],
    "max_model_len": [-2, 0, 1, 513],
    "max_num_seqs": [0, True],
    "max_num_batched_tokens": [-1],
    "block_size": [0],
    "num_kv_blocks": [0, 10**9],
    "gpu_memory_utilization": [0, 1.5, nan],
    "enforce_eager": ["yes"],
    "max_loras": [0],
    "tensor_parallel_size": [0, 3],
    "speculative_config": ["ngram"],
    "enable_sleep_mode": ["no"],
    "trust_remote_code": ["yes"],
    "quantization": ["awq"],
    "disable_log_stats": [False],
    "max_logprobs": [21, -1],
    "revision": [5, "main"],
}


@pytest.mark.parametrize("name", BAD_PARAMS)
def test_a_bad_sampling_value_is_named(name):
    for value in BAD_PARAMS[name]:
        with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
            SamplingParams(**{name: value})


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_a_bad_engine_option_is_named(folder, name):
    for value in BAD_OPTIONS[name]:
        with pytest.raises((ValueError, TypeError), match=name):
            tiny.engine(folder, **{name: value})
