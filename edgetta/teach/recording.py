"""Replaying policies on a bundle's stored examples, under one correction or another."""

from collections.abc import Mapping, Sequence

import numpy as np

from edgetta.data.sets import LabelledSet
from edgetta.imaging.quality import Inspect
from edgetta.policy.correction import Correction, widened
from edgetta.policy.looks import Look, Outputs
from edgetta.policy.schema import Policy
from edgetta.replay.bank import Replayer
from edgetta.replay.examples import Examples, FittedLook

Logits = dict[FittedLook, np.ndarray]
"""Corrected ones, row for row with `Examples.looks`."""


def corrected(
    examples: Examples,
    classes: int,
    parts: Sequence[tuple[np.ndarray, Mapping[str, Correction | None]]],
) -> Logits:
    """Each part is a mask of the images, and the correction of each model for those."""
    found = {}
    for key, seen in examples.looks.items():
        found[key] = logits = widened(seen.logits, classes)
        for mask, corrections in parts:
            if correction := corrections.get(key.look.model):
                own, features = mask[seen.rows], seen.features[mask[seen.rows]].astype(np.float32)
                logits[own, : len(correction.bias)] += correction.change_in_bulk(features)
    return found


def as_set(examples: Examples, labels: tuple[str, ...]) -> LabelledSet:
    def read(_: int) -> np.ndarray:
        raise AssertionError("a bundle keeps no pixels")

    digests = [digest.tobytes() for digest in examples.digests]
    return LabelledSet(
        labels, examples.labels, ("",) * len(digests), examples.groups, digests, read
    )


class Recording(Replayer):
    """Where a look at an image was not kept, another of the same model stands in for it."""

    def __init__(
        self, examples: Examples, data: LabelledSet, logits: Logits, policy: Policy
    ) -> None:
        super().__init__(data, next(iter(logits.values())).shape[1])
        self._examples, self._logits, self._policy = examples, logits, policy
        self._places = {key: np.full(len(examples), -1) for key in examples.looks}
        for key, seen in examples.looks.items():
            self._places[key][seen.rows] = np.arange(len(seen.rows))

    def can_replay(self, exactly: bool = False) -> np.ndarray:
        """For each image, whether there is a look of each model, or `exactly` every look."""
        if exactly:
            wanted = [FittedLook(look, self._policy.fit) for look in self._policy.looks]
            masks = [[self._places.get(key, -1 - self.rows) >= 0] for key in wanted]
        else:
            kept = [self._keys_for(look) for look in self._policy.looks]
            masks = [[self._places[key] >= 0 for key in keys] for keys in kept]
        return np.all([np.any(each, axis=0) for each in masks], axis=0)

    def outputs(
        self, looks: Sequence[Look], rows: np.ndarray, want: Inspect = Inspect.NOTHING
    ) -> Outputs:
        columns: list[np.ndarray] = []
        for at, look in enumerate(looks):
            lacking = np.ones(len(rows), bool)
            for key in self._keys_for(look):
                places = self._places[key][rows]
                stored = self._logits[key], *(self._examples.looks[key][2:] if want else ())
                columns = columns or [
                    np.zeros((len(rows), len(looks), each.shape[1]), np.float32) for each in stored
                ]
                taken = lacking & (places >= 0)
                for column, values in zip(columns, stored, strict=True):
                    column[taken, at] = values[places[taken]]
                lacking &= ~taken
        return Outputs(*columns)

    def _keys_for(self, look: Look) -> list[FittedLook]:
        """The best first."""
        keys = (key for key in self._places if key.look.model == look.model)
        return sorted(keys, key=lambda key: key != (look, self._policy.fit))
