"""Starts Triton's interpreter, which runs kernels on a CPU, with NumPy."""

import os
import sys
from typing import Any


def start() -> None:
    """Triton reads the switch once, when it is first imported."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(
            "backend='triton' on a CPU needs Triton's interpreter, but Triton was imported without "
            "it (transformers does that). Set TRITON_INTERPRET=1 before you start Python."
        )
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.runtime.interpreter as interpreter

    if sys.modules["triton"].__version__.startswith("3.6."):
        # It loops over a loaded bound through int(one-element array), which NumPy 2.4 refuses.
        def patch(tensor: type, scope: Any, patch: Any = interpreter._patch_lang_tensor) -> None:
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = patch
