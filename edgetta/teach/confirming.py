"""Whether a lesson shows that an added class leaves the others their answers under its camera.

`policy.drift.takeover` says why a class needs that.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from edgetta.bundle.read import StoredBundle
from edgetta.calibrate.usual.cameras import MOST_LACKING
from edgetta.data.sets import LabelledSet, digests_of
from edgetta.teach.harm import Comparison
from edgetta.teach.layer import LEAST_TO_SHOW_A_CAMERA

_ENOUGH_CLASSES = 8  # a fit to photos of fewer may learn only those, and give it all the rest
_MOST_TAKEN = 0.2  # of the lesson's images of the other classes, when they are held out


class Unconfirmed(NamedTuple):
    waiting: tuple[int, ...]  # with any that this lesson adds
    shown: tuple[int, ...]  # those of them that it has beside enough of the other classes

    def after(self, new_images: Iterable[Comparison]) -> tuple[int, ...]:
        """The classes that still wait, from each policy's answers to the lesson's new images."""
        for each in new_images:
            taken = np.isin(each.answers[~np.isin(each.truth, self.waiting)], self.shown)
            if taken.sum() > _MOST_TAKEN * len(taken):
                return self.waiting
        return tuple(label for label in self.waiting if label not in self.shown)


def find_unconfirmed(bundle: StoredBundle, folder: LabelledSet) -> Unconfirmed:
    """Images that the bundle has met before do not count: they may be from an earlier camera."""
    manifest, classes = bundle.manifest, len(folder.classes)
    waiting = (*manifest.unconfirmed, *range(len(manifest.labels), classes))
    lists = [fitted.images for fitted in manifest.policies.values()]
    lists += filter(None, [manifest.training_images, manifest.taught_images])
    met = digests_of(b"".join(map(bundle.read, lists)))
    others = {
        digest: label
        for digest, label in zip(folder.digests, folder.labels.tolist(), strict=True)
        if digest not in met and label not in waiting
    }
    needed = min(_ENOUGH_CLASSES, (1 - MOST_LACKING) * (classes - len(waiting)))
    enough = len(others) >= LEAST_TO_SHOW_A_CAMERA and len(set(others.values())) >= needed
    return Unconfirmed(waiting, tuple(at for at in waiting if enough and at in folder.labels))
