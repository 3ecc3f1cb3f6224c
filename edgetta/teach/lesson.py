"""What a lesson starts from: its images, run through the models, and what the bundle keeps."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from edgetta.bundle.flags import calibrate_command
from edgetta.bundle.manifest import DEFAULT_POLICY, Manifest
from edgetta.bundle.read import StoredBundle, require_features
from edgetta.calibrate.acceptance import least_answers
from edgetta.calibrate.images import group_near_copies
from edgetta.calibrate.usual.cameras import MOST_LACKING
from edgetta.data.names import match
from edgetta.data.sets import LabelledSet, open_set
from edgetta.errors import EdgettaError
from edgetta.imaging.views import CropMode
from edgetta.options.teach import TeachOptions
from edgetta.policy.schema import Policy
from edgetta.policy.words import HOW_TO_CONFIRM
from edgetta.replay.bank import Bank
from edgetta.replay.examples import Examples, evenly, most_examples, record
from edgetta.runtime.models import LoadedModels
from edgetta.teach.adding import check_added_keep_images, check_can_add, with_added
from edgetta.teach.confirming import Unconfirmed, find_unconfirmed
from edgetta.text import get_logger

log = get_logger(__name__)

_KEPT_OF_A_CLASS = 5
_LEAST_OF_A_NEW_CLASS = 2


@dataclass(frozen=True)
class Material:
    labels: tuple[str, ...]  # with any new ones
    aliases: tuple[str, ...]
    examples: Examples  # every policy's, then the earlier lessons', then this one's
    own: Mapping[str, np.ndarray]  # by policy: which of them are its calibration images
    may_certify: bool  # whether this lesson could be large enough to renew a promise
    is_new: np.ndarray  # which of them were not taught before
    unconfirmed: Unconfirmed

    def lacking(self, lesson: int, policy: str) -> np.ndarray:
        """The classes that a policy was calibrated on, and that a lesson has no image of."""
        labels = self.examples.labels
        return np.setdiff1d(labels[self.own[policy]], labels[self.examples.lesson == lesson])

    def cameras(self, policy: str) -> np.ndarray:
        """A number for the camera of each image that shows what usual frames are like, or else -1.

        A lesson of a few classes cannot vouch for its camera. The others may look just like those.
        Any lesson's images of a new class are all that is known of it, and join the old camera's.
        """
        lesson, labels = self.examples.lesson, self.examples.labels
        calibrated = np.unique(labels[self.own[policy]])
        most = MOST_LACKING * len(calibrated)
        broad = [each for each in np.unique(lesson) if len(self.lacking(each, policy)) <= most]
        cameras = np.where(np.isin(lesson, broad), lesson, -1)
        return np.where(np.isin(labels, calibrated), cameras, 0)


def check_teachable(bundle: StoredBundle) -> None:
    manifest = bundle.manifest
    for model in manifest.models.values():
        require_features(bundle, model, "teach")
    lacking = [name for name, fitted in manifest.policies.items() if not fitted.examples]
    if lacking or not manifest.policies:
        name = next(iter(lacking or manifest.outdated_policies), DEFAULT_POLICY)
        state = "was fitted by an older edgetta" if lacking else "is not calibrated"
        raise EdgettaError(
            f"Policy {name!r} of {bundle.path} {state}, so it keeps nothing of the old images, "
            "which a lesson must not spoil.",
            f"Run, with images of the old kind: {calibrate_command(bundle, name)}",
        )


def gather(engine: LoadedModels, options: TeachOptions) -> Material:
    bundle, manifest = engine.bundle, engine.bundle.manifest
    labels, aliases = with_added(manifest, options.add)
    images = _open(options, manifest, labels, aliases)
    files = [fitted.examples for fitted in manifest.policies.values()]
    stored = {
        file: Examples.from_stored(bundle.arrays(file))
        for file in [*files, manifest.lessons]
        if file
    }
    earlier = stored[manifest.lessons] if manifest.lessons else None
    number = int(earlier.lesson.max()) + 1 if earlier else 1
    unconfirmed = find_unconfirmed(bundle, images, match(options.add, labels, aliases))
    # A folder that has grown is one lesson. But it says nothing of the camera of an added class.
    if earlier and manifest.lessons and not unconfirmed.is_alone:
        given = set(images.digests)
        is_given = [digest.tobytes() in given for digest in earlier.digests]
        stored[manifest.lessons] = replace(
            earlier, lesson=np.where(is_given, number, earlier.lesson)
        )
    may_certify = len(images) >= 2 * _least_for_a_promise(manifest)
    policies = _loaded_policies(engine)
    folder, is_new = _sort_out(images, earlier, bundle, policies)
    if may_certify:
        with _bank(engine, folder, policies[0].fit) as bank:
            group_near_copies(bank)
            folder = bank.data
    new = _run(engine, policies, folder.subset(is_new), number)
    # Where the bundle has one of these images already, the newest label is the true one.
    digests = {digest.tobytes() for digest in new.digests}
    parts = {
        file: each.take(np.flatnonzero([d.tobytes() not in digests for d in each.digests]))
        for file, each in stored.items()
    }
    if not all(len(parts[file]) for file in files if file):
        raise EdgettaError(
            "These are the images that the bundle was calibrated on.",
            "Give teach some from the new camera, or of the new class.",
        )
    origin = np.repeat(np.arange(len(parts) + 1), [*map(len, parts.values()), len(new)])
    own = {
        name: origin == list(parts).index(file)
        for name, file in zip(manifest.policies, files, strict=True)
        if file
    }
    examples = _with_groups_of(folder, Examples.join([*parts.values(), new]))
    check_added_keep_images(manifest, list(stored.values()), examples)
    if labels != manifest.labels:
        check_can_add(bundle, examples, labels, unconfirmed.is_alone)
    return Material(labels, aliases, examples, own, may_certify, origin == len(parts), unconfirmed)


def most_lessons(manifest: Manifest, looks: int) -> int:
    return most_examples(manifest, list(manifest.models.values()), looks, _KEPT_OF_A_CLASS)


def _open(
    options: TeachOptions, manifest: Manifest, labels: tuple[str, ...], aliases: tuple[str, ...]
) -> LabelledSet:
    images = open_set(options.data, manifest.pixel_range, "val", options.split)
    try:
        images = images.aligned(labels, aliases)
    except EdgettaError as error:
        if images.unchecked:
            raise
        fix = "Correct the name, or give --add NAME if it is a new class."
        raise EdgettaError(error.cause, fix) from error
    for label in range(len(manifest.labels), len(labels)):
        if (count := len(set(images.samples[images.labels == label]))) < _LEAST_OF_A_NEW_CLASS:
            raise EdgettaError(
                f"--add names {labels[label]!r}, and the data has {count} independent image(s) "
                "of it. A group counts once.",
                f"Give at least {_LEAST_OF_A_NEW_CLASS}; five or more are best.",
            )
    return images


def _sort_out(
    images: LabelledSet, earlier: Examples | None, bundle: StoredBundle, policies: list[Policy]
) -> tuple[LabelledSet, np.ndarray]:
    """The images that were taught already, with as many new ones as fit, and which are new.

    So one folder can grow, and be taught again.
    """
    taught = set()
    if earlier:
        taught = set(zip(map(np.ndarray.tobytes, earlier.digests), earlier.labels, strict=True))
    known = np.array([pair in taught for pair in zip(images.digests, images.labels, strict=True)])
    if not len(new := np.flatnonzero(~known)):
        fix = (
            "Add some more. If the alarm has sounded on their camera since you calibrated again, "
            "you may instead calibrate on its images, with --name."
        )
        if bundle.manifest.unconfirmed:
            fix = (
                f"An added class waits to be confirmed. {HOW_TO_CONFIRM} If the last change taught "
                "just such photos without that, run `edgetta undo`, and they count again."
            )
        raise EdgettaError(
            f"{bundle.path} has been taught all of these images already.",
            f"Nothing was changed. {fix}",
        )
    looks = len({(look, policy.fit) for policy in policies for look in policy.looks})
    if len(new) > (most := most_lessons(bundle.manifest, looks)):
        log.info("A lesson takes at most %d images, so they are drawn from each class.", most)
        new = new[evenly(images.labels[new], most)]
    rows = np.union1d(np.flatnonzero(known), new)
    return images.subset(rows), ~known[rows]


def _with_groups_of(folder: LabelledSet, examples: Examples) -> Examples:
    """A clip that was taught in two goes is still one group."""
    sample_of = dict(zip(folder.digests, folder.samples.tolist(), strict=True))
    samples = np.array([sample_of.get(digest.tobytes(), -1) for digest in examples.digests])
    groups = examples.groups.copy()
    for sample in np.flatnonzero(np.bincount(folder.samples) > 1):
        spanned = groups[samples == sample]
        groups[np.isin(groups, spanned)] = spanned[0]
    return replace(examples, groups=groups)


def _least_for_a_promise(manifest: Manifest) -> float:
    shares = [
        share
        for fitted in manifest.policies.values()
        for share in (fitted.wanted_accuracy, *(1 - x for x in fitted.wanted_max_miss.values()))
        if share
    ]
    return min(map(least_answers, shares), default=np.inf)


def _loaded_policies(engine: LoadedModels) -> list[Policy]:
    for name, fitted in engine.bundle.manifest.policies.items():
        if (fitted.precision == "int8") != (engine.main.precision == "int8"):
            raise EdgettaError(
                f"Policy {name!r} was fitted in {fitted.precision}, and this lesson would run in "
                f"{engine.main.precision}, whose features differ.",
                f"Give --precision {fitted.precision}, or calibrate or remove that policy.",
            )
    return [engine.policy(name)[0] for name in engine.bundle.manifest.policies]


def _bank(engine: LoadedModels, images: LabelledSet, fit: CropMode | None) -> closing[Bank]:
    """The images as a policy with this fit will see them on the robot."""
    return closing(Bank(engine, images, engine.fit_for(fit, images.boxes is not None)))


def _run(
    engine: LoadedModels, policies: list[Policy], images: LabelledSet, number: int
) -> Examples:
    """Every look of every policy."""
    parts = []
    for fit in dict.fromkeys(policy.fit for policy in policies):
        with _bank(engine, images, fit) as bank:
            looks = {look: bank.rows for p in policies if p.fit == fit for look in p.looks}
            parts.append(record(bank, fit, bank.rows, looks, number, np.ones(len(images), bool)))
    return replace(parts[0], looks={k: seen for part in parts for k, seen in part.looks.items()})
