"""Draw the pivot search in the first row of logits: a line for each pass, as the range closes in.

The pivots and the counts are those of the kernel's own calls of `_compare`. The range starts as the
whole row's, or as the one that `_kth_largest` was given. From there it is what the passes before
have shown, so a kernel that narrows it wrongly has pivots outside it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from loads.experiment import Experiment
from loads.page import COLOURS, FAINT_INK, HELD, INK, LEFT, ROW_HEIGHT, TRACK, Page

AXIS = 380  # the width of the logits' range
NUM_BINS = 76
HISTOGRAM_HEIGHT = 40
HEADINGS = {"low": 50, "high": 100, "pivot": 150, "above it": 210}  # and where each column ends


class Step(NamedTuple):
    low: float
    high: float
    pivot: float
    num_above: int


def steps_of(experiment: Experiment) -> tuple[list[Step], float, float]:
    """The passes that have a finite pivot, and the range that is left after them."""
    logits = experiment.case.inputs["logits"][0]
    top_k = _top_k(experiment)
    whole_row = logits.min().item(), logits.max().item()
    low, high = experiment.first_ranges.get(logits.data_ptr(), whole_row)
    steps = []
    for row, pivot, num_above, above, below in experiment.passes:
        if row == logits.data_ptr() and math.isfinite(pivot):
            steps.append(Step(low, high, pivot, num_above))
            if num_above >= top_k:
                low = max(low, above)
            else:
                high = max(low, min(high, below))  # a given `low` may be above the k-th largest
    return steps, low, high


def draw(page: Page, experiment: Experiment) -> None:
    logits = experiment.case.inputs["logits"][0].numpy()
    top_k = _top_k(experiment)
    steps, low, high = steps_of(experiment)
    if not steps:
        return

    def x_of(logit: float) -> float:
        return LEFT + float(np.interp(logit, [logits.min(), logits.max()], [0, AXIS]))

    page.row_label("The search", 'font-weight="bold"')
    text = (
        f"in logits row 0, for k = {top_k}. A bar runs from low to high, and a tick is the pivot."
    )
    page.text(LEFT, page.y, text)
    page.y += ROW_HEIGHT + 6
    _draw_histogram(page, logits, x_of)
    _write_columns(page, list(HEADINGS), FAINT_INK)
    page.y += ROW_HEIGHT

    for number, step in enumerate(steps, start=1):
        page.row_label(f"pivot {number}")
        _draw_range(page, x_of(step.low), x_of(step.high))
        page.path(f"M{x_of(step.pivot):.1f} {page.y + 4}v10", INK)
        figures = [f"{value:.3f}" for value in (step.low, step.high, step.pivot)]
        _write_columns(page, [*figures, f"{step.num_above:,}"])
        outcome = "low rises" if step.num_above >= top_k else "high falls"
        page.text(LEFT + AXIS + max(HEADINGS.values()) + 16, page.y - 1, outcome)
        page.y += ROW_HEIGHT
    page.row_label("the threshold" if low == high else "not yet one value")
    _draw_range(page, x_of(low), x_of(high))
    _write_columns(page, [f"{low:.3f}", f"{high:.3f}"])
    page.y += 2 * ROW_HEIGHT


def _top_k(experiment: Experiment) -> int:
    return int(experiment.case.inputs["top_k"][0])


def _draw_histogram(page: Page, logits: np.ndarray, x_of: Callable[[float], float]) -> None:
    """How many logits have each value, over an axis of those values."""
    counts, edges = np.histogram(logits, bins=NUM_BINS)
    page.y += HISTOGRAM_HEIGHT - ROW_HEIGHT
    page.row_label(f"{len(logits):,} logits")
    page.y += ROW_HEIGHT
    for count, edge in zip(counts.tolist(), edges.tolist()):
        height = math.ceil(HISTOGRAM_HEIGHT * count / counts.max())
        page.box(x_of(edge), page.y - height, AXIS / NUM_BINS, height, f'fill="{HELD}"')
    page.row_label("value")
    for value in range(math.ceil(logits.min()), math.floor(logits.max()) + 1):
        page.path(f"M{x_of(value):.1f} {page.y}v3", FAINT_INK)
        page.text(x_of(value), page.y, str(value), FAINT_INK, 'text-anchor="middle"')


def _draw_range(page: Page, left: float, right: float) -> None:
    page.box(LEFT, page.y, AXIS, ROW_HEIGHT - 2, f'fill="{TRACK}"')
    page.box(left - 1, page.y, right - left + 2, ROW_HEIGHT - 2, f'fill="{COLOURS[0]}"')


def _write_columns(page: Page, texts: list[str], ink: str = INK) -> None:
    for text, right in zip(texts, HEADINGS.values()):
        page.text(LEFT + AXIS + right, page.y - 1, text, ink, 'text-anchor="end"')
