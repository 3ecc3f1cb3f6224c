"""What a lesson must have, if classes are added."""

import numpy as np

from edgetta.bundle.manifest import Manifest
from edgetta.bundle.read import StoredBundle
from edgetta.calibrate.usual.classes import class_means
from edgetta.calibrate.usual.pictures import MOST_EMPTY
from edgetta.data.names import check_class_count, check_one_spelling, clean, loose
from edgetta.errors import EdgettaError
from edgetta.policy.drift.reference import contrast_and_sharpness
from edgetta.replay.examples import Examples
from edgetta.teach.head_start import LEAST_OTHERS
from edgetta.teach.layer import LEAST_TO_SHOW_A_CAMERA

_LEAST_SPREAD = 0.4  # of log contrast and sharpness, so that a steady rig's parts may differ
_MOST_UNLIKE = 2.5  # standard deviations; classes of one camera seldom lie further apart


def with_added(manifest: Manifest, add: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A class that is there already stays as it is, so the same command can be run again."""
    known = {loose(name) for name in (*manifest.labels, *manifest.aliases)}
    added = tuple(dict.fromkeys(clean(name) for name in add if loose(name) not in known))
    check_one_spelling(added)
    check_class_count(len(manifest.labels) + len(added), "With --add, the model")
    return manifest.labels + added, manifest.aliases and manifest.aliases + added


def check_can_add(
    bundle: StoredBundle, examples: Examples, labels: tuple[str, ...], alone: bool
) -> None:
    """`alone` is whether the lesson fails to show the other classes beside the new ones."""
    old_classes = len(bundle.manifest.labels)
    if (count := np.sum(examples.labels < old_classes)) < LEAST_OTHERS:
        raise EdgettaError(
            f"{bundle.path} and this lesson have {count} images of the other classes. That is too "
            "few to keep a new class from taking their answers.",
            f"Nothing was saved. Put at least {LEAST_OTHERS - count} more of them in the lesson, "
            "or calibrate again on more.",
        )
    if not alone:
        return
    for label in range(old_classes, len(labels)):
        if _unlike_any_picture(examples, label, old_classes):
            raise EdgettaError(
                f"The photos of {labels[label]!r} are unlike any other class's in contrast or "
                "sharpness. If the camera is the cause, the new class would take all its frames.",
                "Nothing was saved. Put two photos of each other class in the lesson, newly taken "
                f"with the same camera, and at least {LEAST_TO_SHOW_A_CAMERA} in all.",
            )


def check_added_keep_images(manifest: Manifest, stored: list[Examples], now: Examples) -> None:
    emptied = np.setdiff1d(np.concatenate([each.labels for each in stored]), now.labels)
    if added := [manifest.labels[at] for at in emptied if at >= manifest.first_added]:
        raise EdgettaError(
            f"This lesson gives another label to every image of {added[0]!r}, which `teach` "
            "added. That would leave a class that nothing is known of.",
            "Nothing was saved. Put some other images of it in the lesson. A class cannot be "
            "renamed, but `edgetta undo` removes it if the last change added it. Otherwise export "
            "to another folder, calibrate that, and teach it.",
        )


def _unlike_any_picture(examples: Examples, label: int, old_classes: int) -> bool:
    """Than those of each old class, under each camera. An empty belt is meant to be."""
    seen = max(examples.looks.values(), key=lambda each: len(each.rows))
    labels, values = examples.labels[seen.rows], contrast_and_sharpness(seen.quality)
    own, old = values[labels == label].mean(axis=0), labels < old_classes
    kinds = (examples.lesson[seen.rows] * old_classes + labels)[old]
    kinds = np.unique(kinds, return_inverse=True)[1]
    gaps = class_means(values[old], kinds, kinds.max() + 1) - own
    gaps /= np.maximum(_LEAST_SPREAD, values[old].std(axis=0))
    return bool(np.hypot(*gaps.T).min() > _MOST_UNLIKE and np.exp(own[0]) > MOST_EMPTY)
