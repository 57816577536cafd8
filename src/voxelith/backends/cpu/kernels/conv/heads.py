"""Softmax and arg-max over the filters, for one vector of voxels whose scores are in scratch memory."""

from collections.abc import Iterator

from voxelith.backends.common.formulas import maximum
from voxelith.backends.common.functions import exp_of_negative
from voxelith.backends.cpu.builder import Builder, Index, Pointer, Variable, Vector
from voxelith.shapes.dtypes import INT32

MOST_CLASSES = 256  # The scores stay in the first-level cache, and their sum is short enough for float32.


def classify(k: Builder, head: str, scores: Pointer, classes: int) -> Iterator[tuple[Index, Vector]]:
    """Yield each channel of the head's result, with its value. Score f is the vector at scores[f × lanes]."""
    best = Variable(scores.load())
    if head == "argmax":
        label = Variable(k.vector(0, INT32))
        with k.loop(1, classes) as f:
            score = (scores + f * k.lanes).load()
            wins = ~(score <= best.value) & ~best.value.is_nan()  # The first wins a tie, and NaN beats any number.
            best.value, label.value = score.where(wins, best.value), k.vector(f, INT32).where(wins, label.value)
        yield 0, label.value
        return

    total = Variable(k.vector(0))
    with k.loop(1, classes) as f:
        best.value = maximum(best.value, (scores + f * k.lanes).load())
    with k.loop(0, classes * k.lanes, k.lanes) as place:
        (scores + place).store(power := exp_of_negative((scores + place).load() - best.value))
        total.value += power
    scale = 1 / total.value
    with k.loop(classes) as f:
        yield f, (scores + f * k.lanes).load() * scale
