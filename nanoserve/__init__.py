"""nanoserve: an LLM inference engine to read in an afternoon. Start at docs/00-map.md."""

from pathlib import Path as _Path
from typing import TYPE_CHECKING, Any

from nanoserve.options.lora_request import LoRARequest
from nanoserve.options.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from nanoserve.llm import LLM

__all__ = ["LLM", "LoRARequest", "SamplingParams", "StructuredOutputsParams"]

# nanoserve/kernels is a link to ../kernels. A clone without links (Windows) has a file there.
if not _Path(__file__).with_name("kernels").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    """`LLM` is imported on first use, so that the scheduler can be imported without torch."""
    if name != "LLM":
        raise AttributeError(f"module 'nanoserve' has no attribute {name!r}")
    from nanoserve.llm import LLM

    return LLM
