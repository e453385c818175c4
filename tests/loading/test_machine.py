"""A first run on a GPU, played on any machine: each thing that can be missing gets one line."""

import warnings
from unittest import mock

import pytest
import torch

from nanoserve.loading import machine
from nanoserve.loading.model_config import read_model_config
from nanoserve.options.engine_config import EngineConfig
from tests import tiny


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    """Settle options on a machine that has two working GPUs and the tools for Triton."""
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(machine.sysconfig, "get_paths", lambda scheme: {"include": tmp_path})
    monkeypatch.setattr(machine.shutil, "which", lambda name: name in ("gcc", "clang"))
    monkeypatch.setattr(machine, "importlib", mock.Mock())  # which finds Triton, even on a Mac
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(total_memory=8e10))

    def resolve(major=9, checkpoint="bfloat16", **options):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 5))
        model_config = read_model_config(tiny.save_config(tmp_path, dtype=checkpoint))
        return machine.resolve(EngineConfig("any", **options), model_config)

    return resolve


@pytest.mark.parametrize(
    "major, checkpoint, dtype, num_warnings",
    [(8, "bfloat16", "bfloat16", 0), (8, "float16", "float16", 0), (7, "bfloat16", "float16", 1)],
)
def test_auto_on_a_gpu(resolve, caplog, major, checkpoint, dtype, num_warnings):
    config = resolve(major, checkpoint, device="cuda:1")
    assert (config.device, config.backend, config.dtype) == ("cuda:1", "triton", dtype)
    assert caplog.text.count("no bfloat16") == len(caplog.records) == num_warnings


def test_a_driver_that_is_too_old(resolve, monkeypatch):
    def is_available():
        warnings.warn("The NVIDIA driver on your system is too old. Please update", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    with pytest.raises(ValueError, match=r"^There is a GPU.*too old\). Update.*device='cpu'.$"):
        resolve()
    assert resolve(device="cpu").backend == "numba"


def test_a_gpu_without_triton_or_gcc_as_on_windows(resolve, monkeypatch, caplog):
    machine.importlib.util.find_spec.return_value = None
    monkeypatch.setenv("CC", "absent-cc")
    config = resolve()
    assert (config.device, config.backend) == ("cuda:0", "torch")
    assert "Triton, which is for Linux and WSL, is missing" in caplog.text
    for device in "cuda", "cpu":
        with pytest.raises(ValueError, match="needs Triton.*backend='auto'"):
            resolve(backend="triton", device=device)


def test_no_c_compiler(resolve, monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    with pytest.raises(ValueError, match="C compiler.*absent-cc.*backend='torch'"):
        resolve()
    assert resolve(backend="torch").device == "cuda:0"


def test_no_python_header(resolve, tmp_path):
    (tmp_path / "Python.h").unlink()
    with pytest.raises(ValueError, match="Python.h.*python3-dev"):
        resolve()
