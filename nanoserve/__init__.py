"""nanoserve: an LLM inference engine to read in an afternoon. Start at `Engine.step`."""

from pathlib import Path as _Path

# nanoserve/kernels is a link to ../kernels. A clone without links (Windows) has a file there.
if not _Path(__file__).with_name("kernels").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

from nanoserve.llm import LLM
from nanoserve.options.outputs import LoRARequest
from nanoserve.options.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = ["LLM", "LoRARequest", "SamplingParams", "StructuredOutputsParams"]
