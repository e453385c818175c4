import pytest
import torch

from nanoserve.kernels.backend import load_backend
from tests.tiny import DEVICE, needs_triton


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def kernels(request, monkeypatch):
    """Each back end in turn. Interpreted kernels have their loads and stores checked."""
    backend = load_backend(request.param, torch.device(DEVICE))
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
