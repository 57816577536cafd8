"""What is to be made of a network's scores. `scores` has the arithmetic."""

from dataclasses import dataclass, replace

from voxelith.errors import ArgumentError


@dataclass(frozen=True)
class LabelRule:
    """How scores become the result.

    Under a sigmoid each channel is a label of its own, after the background's. Under a softmax the first channel is the
    background.
    """

    output: str
    activation: str
    threshold: float | None
    are_probabilities: bool

    @staticmethod
    def of(
        output: str, activation: str | None, threshold: float | None, ending: str | None, classes: int
    ) -> "LabelRule":
        if activation == "softmax" and classes == 1:
            raise ArgumentError("A softmax over the network's one channel would be 1 everywhere: choose sigmoid.")
        is_sigmoid = classes == 1 or (ending == "sigmoid" and threshold is not None)
        return LabelRule(output, activation or ("sigmoid" if is_sigmoid else "softmax"), threshold, ending is not None)

    @property
    def is_arg_max(self) -> bool:
        return (self.output, self.activation, self.threshold) == ("labels", "softmax", None)

    def labelling(self) -> "LabelRule":
        """Return the rule that turns this one's raw values or probabilities into labels."""
        return replace(
            self, output="labels", are_probabilities=self.are_probabilities or self.output == "probabilities"
        )

    def label_count(self, classes: int) -> int:
        return classes + (self.activation == "sigmoid")
