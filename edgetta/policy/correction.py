"""What `teach` adds to a model's last layer. It is applied to the graph's outputs, on the host."""

from typing import NamedTuple

import numpy as np


class Correction(NamedTuple):
    weight: np.ndarray  # (classes, features)
    bias: np.ndarray  # (classes,)

    def apply(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        return widened(logits, len(self.bias)) + self._change(features)

    def remove(self, logits: np.ndarray, features: np.ndarray, outputs: int) -> np.ndarray:
        """The graph's own `outputs` logits, from corrected ones."""
        return (logits - self._change(features))[..., :outputs]

    def change_in_bulk(self, features: np.ndarray) -> np.ndarray:
        """What `apply` adds, but through BLAS, for use where no model is running."""
        return features @ self.weight.T + self.bias

    def _change(self, features: np.ndarray) -> np.ndarray:
        return np.einsum("...f,cf->...c", features, self.weight) + self.bias


def widened(logits: np.ndarray, classes: int) -> np.ndarray:
    """A class that the graph lacks starts from the mean of the others' logits."""
    added = logits.mean(axis=-1, keepdims=True).repeat(classes - logits.shape[-1], axis=-1)
    return np.concatenate([logits, added], axis=-1)
