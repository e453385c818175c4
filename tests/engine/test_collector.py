"""An LLM keeps nothing of its caller's alive."""

import gc
import weakref

from nanoserve import LLM


def test_a_notebooks_failed_cell_does_not_keep_the_old_engine(folder):
    def failed_cell(llm):
        try:
            llm.generate(None)
        except Exception as error:
            kept = error  # a cycle: the error, its traceback, and this frame with its `llm`
            return kept

    llm = LLM(folder, device="cpu")
    old_engine = weakref.ref(llm.engine)
    last_error = failed_cell(llm)  # a notebook keeps it for the debugger
    llm = LLM(folder, device="cpu")
    assert old_engine() is not None
    del last_error
    gc.collect()
    assert old_engine() is None
    llm.close()
