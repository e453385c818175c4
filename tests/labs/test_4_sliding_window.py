"""Lab 4: sliding-window attention. Change kernels/attention.py, and carry the window there."""

import pytest

from tests import tiny

WINDOW = 24


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=WINDOW)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=tiny.needs_triton)])
@pytest.mark.parametrize("length", [WINDOW - 2, 90])
def test_logits_equal_transformers_beyond_the_window(mistral, backend, length):
    llm = tiny.engine(mistral, backend=backend, max_model_len=300, max_num_batched_tokens=40)
    tiny.assert_matches(llm, tiny.reference(mistral), tiny.prompt(length), count=5)


@tiny.needs_triton
def test_kv_bytes(mistral, score, monkeypatch):
    from tests.kernels.triton_internals import count_loads

    llm = tiny.engine(mistral, backend="triton", max_model_len=300)
    llm.engine.add_request("0", tiny.prompt(250), tiny.greedy(2))
    llm.engine.step()
    runner = llm.engine.worker.runner
    loads = count_loads(monkeypatch, [tensor for layer in runner.cache for tensor in layer])

    def decode():
        llm.engine.step()
        assert loads, "the Triton kernel has to read the cache itself"
        return sum(loads)

    token_bytes = runner.block_bytes // llm.engine.config.block_size
    score(decode, "KV bytes in a decode step", at_most=2 * WINDOW * token_bytes)
