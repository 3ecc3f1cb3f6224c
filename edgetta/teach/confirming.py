"""Whether a lesson shows that an added class leaves the others their answers under its camera.

Photos of one class cannot show what is the class and what is the camera. If they were taken through
a mesh, say, every frame of that camera may get the new label, and all look usual for it. Nothing
tells that from a true batch of the class. So it is not accepted until a lesson has confirmed it.
"""

from collections.abc import Iterable, Sequence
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
    waiting: tuple[int, ...]  # from before, and every added class that this lesson has more of
    shown: tuple[int, ...]  # those of them that it has beside enough of the other classes
    asked: tuple[int, ...] = ()  # those of these that were waiting before
    is_alone: bool = False  # whether it has more of an added class, but too few of the others

    def after(self, new_images: Iterable[Comparison]) -> tuple[int, ...]:
        """The classes that still wait, from each policy's answers to the lesson's new images."""
        for each in new_images:
            taken = np.isin(each.answers[~np.isin(each.truth, self.waiting)], self.shown)
            if taken.sum() > _MOST_TAKEN * len(taken):
                return self.waiting
        return tuple(label for label in self.waiting if label not in self.shown)


def find_unconfirmed(
    bundle: StoredBundle, folder: LabelledSet, named: Sequence[int]
) -> Unconfirmed:
    """Only the user knows which camera took a class's earlier photos, so it must be `named` again.

    Images that the bundle has met before do not count, since they may be from an earlier camera.
    """
    manifest = bundle.manifest
    lists = [fitted.images for fitted in manifest.policies.values()]
    lists += filter(None, [manifest.training_images, manifest.taught_images])
    met = digests_of(b"".join(map(bundle.read, lists)))
    labels = dict(zip(folder.digests, folder.labels.tolist(), strict=True))
    unmet = [label for digest, label in labels.items() if digest not in met]
    grown = {label for label in unmet if label >= manifest.first_added}
    grown |= set(range(len(manifest.labels), len(folder.classes)))
    waiting = tuple(sorted(grown.union(manifest.unconfirmed)))
    others = [label for label in unmet if label not in waiting]
    needed = min(_ENOUGH_CLASSES, (1 - MOST_LACKING) * (len(folder.classes) - len(waiting)))
    if len(others) < LEAST_TO_SHOW_A_CAMERA or len(set(others)) < needed:
        return Unconfirmed(waiting, (), is_alone=bool(grown))
    asked = tuple(at for at in manifest.unconfirmed if at in named and at in folder.labels)
    return Unconfirmed(waiting, (*grown.difference(manifest.unconfirmed), *asked), asked)
