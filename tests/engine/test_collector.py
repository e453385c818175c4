"""An LLM keeps nothing of its caller's alive, and a step keeps nothing longer than it must."""

import gc
import weakref

from nanoserve import LLM
from nanoserve.engine.completion import ParentRequest
from tests import tiny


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


def test_a_steps_batches_are_freed_before_its_outputs_are_made(folder, monkeypatch):
    """Or the collection that the outputs set off would promote the scheduler's lists."""
    engine = tiny.engine(folder).engine
    batches, alive = [], []
    engine.observer = lambda *step: batches.extend(map(weakref.ref, step[:3]))
    output = ParentRequest.output

    def note_the_living(parent):
        alive.extend(batch() is not None for batch in batches)
        return output(parent)

    monkeypatch.setattr(ParentRequest, "output", note_the_living)
    engine.add_request("a", [5], tiny.greedy(3))
    engine.step()
    assert alive == [False, False, False]
