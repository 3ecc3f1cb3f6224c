"""Opening the images that `calibrate` and `teach` fit on."""

import numpy as np

from edgetta.data.copies import with_copies_grouped
from edgetta.data.sets import LabelledSet, open_set
from edgetta.errors import EdgettaError
from edgetta.imaging.quality import Inspect
from edgetta.options.calibrate import CalibrateOptions
from edgetta.policy.looks import Look
from edgetta.policy.presets import FIRST
from edgetta.policy.schema import MAIN, SECOND
from edgetta.replay.bank import Bank, chunks
from edgetta.replay.leakage import seen_before, without_training_images
from edgetta.runtime.models import LoadedModels

_MOST_TAUGHT = 0.02  # of a promise's images; leaving out so few hardly flatters the rest


def unseen_images(engine: LoadedModels, options: CalibrateOptions) -> LabelledSet:
    """Without any that a model has learnt from."""
    bundle, manifest = engine.bundle, engine.bundle.manifest
    images = open_set(options.data, manifest.pixel_range, "val", options.split)
    images = images.aligned(manifest.labels, manifest.aliases)
    taught = seen_before(bundle, manifest.taught_images, images)
    if taught.mean() > _MOST_TAUGHT and (options.target_accuracy or options.miss_rates(manifest)):
        raise EdgettaError(
            f"{taught.sum()} of these {len(images)} images were taught, and cannot count. If they "
            "were the hardest, a promise that is certified on the rest would not hold.",
            "Nothing was saved. Give images that no lesson was picked from, such as another day's.",
        )
    learnt = {
        "the model": (bundle, manifest.training_images),
        "the last layer, by `teach`": (bundle, manifest.taught_images),
    }
    if options.second:
        other, second = engine.models[SECOND]
        learnt["the second model"] = other, second.training_images
    for model, listed in learnt.items():
        images = without_training_images(model, *listed, images)
    return images


def group_near_copies(bank: Bank) -> None:
    """Where a set has no groups. A copy on each side of a split would flatter every figure."""
    if bank.data.states_groups:
        return
    width = bank.engine.bundle.manifest.main.features
    want, parts = Inspect.FEATURES if width else Inspect.NOTHING, []
    bank.fill([Look(MAIN, FIRST)], bank.rows, want)
    for rows in chunks(bank.rows, bank.classes + width):
        outputs = bank.outputs([Look(MAIN, FIRST)], rows, want)
        parts.append((outputs.features if width else outputs.logits)[:, 0].copy())
    bank.data = with_copies_grouped(bank.data, np.concatenate(parts))
