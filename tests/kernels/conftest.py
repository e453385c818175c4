import pytest
import torch

from tests.kernels.backends import named_backend
from tests.tiny import DEVICE, needs_triton

on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="this machine's kernel tests use its GPU")
BACKENDS = [
    "torch",
    pytest.param("triton", marks=needs_triton),
    pytest.param("numba", marks=on_a_cpu),
]


@pytest.fixture(params=BACKENDS)
def kernels(request, monkeypatch):
    """Each back end in turn. Interpreted kernels have their loads and stores checked."""
    backend = named_backend(request.param)
    if request.param == "triton" and DEVICE == "cpu":
        from tests.kernels.triton_internals import check_interpreter

        check_interpreter(monkeypatch)
    torch.manual_seed(0)
    return backend


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    old_gpu = DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    if request.param == torch.bfloat16 and old_gpu:
        pytest.skip("bfloat16 needs sm_80")
    return request.param


def pytest_collection_modifyitems(items):
    """The numba back end has only fp32."""

    def is_possible(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("kernels") != "numba" or params.get("dtype") in (None, torch.float32)

    items[:] = filter(is_possible, items)
