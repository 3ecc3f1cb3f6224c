"""`teach`: python -m benchmarks.teaching [shifts added elsewhere costs]"""

import hashlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

import edgetta
from benchmarks.publish import publish, table
from benchmarks.resources import command
from benchmarks.setups import (
    DINO,
    PLAIN_HEAD,
    R18,
    SETUPS,
    WORK,
    bundle_path,
    data_path,
    first_images,
    head_on,
    images,
    splits,
)
from edgetta.bundle.read import open_bundle
from edgetta.data.sets import DIGEST_SIZE, LabelledSet, open_set
from edgetta.export.finetune.head import HeadTrial
from edgetta.host import cpu_name
from edgetta.imaging.quality import Inspect
from edgetta.policy.checks import unit_length
from edgetta.policy.correction import Correction
from edgetta.policy.looks import Look, Outputs
from edgetta.policy.presets import FIRST
from edgetta.policy.schema import MAIN
from edgetta.replay.bank import Bank, Replayer
from edgetta.replay.examples import evenly
from edgetta.replay.metrics import ece
from edgetta.runtime.models import LoadedModels

PAGE, DRAWS, PHOTOS = "teaching.md", 5, 5
_HEADS = [  # for a new class
    ("Office, ResNet-18", "office", R18, 160),
    ("AID, ResNet-18", "aid", R18, 160),
    ("AID, DINOv2-S", "aid", DINO, 154),
]


def spoilt(data: LabelledSet, kind: str, amount: float = 0) -> LabelledSet:
    def read(index: int) -> np.ndarray:
        image = data.image(index)
        if kind == "noise":
            noise = np.random.RandomState(index).normal(0, amount, image.shape)
            return (image + noise).clip(0, 255).astype(np.uint8)
        if kind == "blur":
            return np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(amount)))
        if kind == "warm":
            return (image * [1 + amount, 1, 1 - amount]).clip(0, 255).astype(np.uint8)
        if kind == "grey":
            return np.asarray(Image.fromarray(image).convert("L").convert("RGB"))
        if kind == "turned":
            return image[::-1, ::-1].copy()
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=int(amount))
        return np.asarray(Image.open(file))

    tags = (digest + f"{kind} {amount} {at}".encode() for at, digest in enumerate(data.digests))
    digests = [hashlib.sha256(tag).digest()[:DIGEST_SIZE] for tag in tags]
    return replace(data, read=read, digests=digests)


class Task(NamedTuple):
    bundle: Path
    old: LabelledSet
    changes: dict[str, LabelledSet]


def calibrated_copy(source: Any, name: str, val: Any, **options: Any) -> Path:
    """With the default policy alone, since `teach` fits every policy again."""
    if not (WORK / name).exists():
        bundle = edgetta.Bundle(shutil.copytree(source, WORK / name))
        for policy in bundle.policies:
            bundle.policy(remove=policy)
    if not (bundle := edgetta.Bundle(WORK / name)).policies:
        bundle.calibrate(val, **options)
    return bundle.path


@cache
def tasks() -> dict[str, Task]:
    office, aid, cifar = splits("office"), SETUPS["resnet18-aid"], SETUPS["resnet56-cifar10"]
    head = head_on("office-160", R18, office.train, input_size=160, **PLAIN_HEAD)
    scenes, tiny = images(aid, "test"), images(cifar, "test")
    return {
        "Office": Task(
            calibrated_copy(head, "teach-office", office.val),
            office.test,
            {"a webcam": open_set(data_path("office/webcam"))},
        ),
        "AID": Task(
            calibrated_copy(bundle_path(aid), "teach-aid", images(aid, "val")),
            scenes,
            {
                "noise": spoilt(scenes, "noise", 15),
                "blur": spoilt(scenes, "blur", 1),
                "no change": scenes,
            },
        ),
        "CIFAR-10": Task(
            calibrated_copy(bundle_path(cifar), "teach-cifar10", images(cifar, "val")),
            tiny,
            {
                "noise": spoilt(tiny, "noise", 15),
                "blur": spoilt(tiny, "blur", 0.8),
                "JPEG": spoilt(tiny, "jpeg", 20),
                "no change": tiny,
            },
        ),
    }


@cache
def models_of(bundle: Path) -> LoadedModels:
    return LoadedModels(open_bundle(bundle), "cpu")


class Taught(Replayer):
    """An untaught bank with a bundle's correction on top, so that each pass is run only once."""

    def __init__(self, bank: Bank, bundle: Path) -> None:
        stored = open_bundle(bundle)
        super().__init__(bank.data, len(stored.manifest.labels))
        file, self._bank = stored.manifest.main.correction, bank
        self._correction = file and Correction(**stored.arrays(file))
        self.policy = stored.manifest.policies["default"].policy

    def outputs(
        self, looks: Sequence[Look], rows: np.ndarray, want: Inspect = Inspect.NOTHING
    ) -> Outputs:
        found = self._bank.outputs(looks, rows, Inspect.FEATURES_AND_QUALITY)
        if not self._correction:
            return found
        return found._replace(logits=self._correction.apply(found.logits, found.features))

    def scores(self, rows: np.ndarray) -> tuple[float, float]:
        made = self.replay(self.policy, rows)
        right = made.index == self.data.labels[rows]
        return 100 * right.mean(), 100 * ece(made.confidence, right)


@contextmanager
def taught(bundle: Path, lesson: LabelledSet, **options: Any) -> Iterator[tuple[Path, bool]]:
    """A copy, and whether the lesson was refused, which leaves it as it was."""
    with tempfile.TemporaryDirectory() as folder:
        copy, refused = edgetta.Bundle(shutil.copytree(bundle, Path(folder, "b"))), False
        try:
            copy.teach(lesson, **options)
        except edgetta.EdgettaError as error:
            if "harm" not in error.cause:
                raise
            refused = True
        yield copy.path, refused


def photos_of(labels: np.ndarray, classes: Any, seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    return np.concatenate(
        [random.permutation(np.flatnonzero(labels == c))[:PHOTOS] for c in classes]
    )


def shifts() -> None:
    rows, refusals = [], 0
    for name, task in tasks().items():
        old = Bank(models_of(task.bundle), task.old)
        for change, data in task.changes.items():
            new, found = Bank(old.engine, data), []
            for seed in range(DRAWS):
                lesson = photos_of(data.labels, range(new.classes), seed)
                three = np.random.default_rng(seed).choice(new.classes, 3, replace=False)
                others = np.setdiff1d(new.rows, lesson)
                olds = others if len(old.rows) == len(new.rows) else old.rows
                row = [Taught(b, task.bundle).scores(r)[0] for b, r in [(new, others), (old, olds)]]
                for some in lesson, lesson[np.isin(data.labels[lesson], three)]:
                    with taught(task.bundle, data.subset(some)) as (copy, refused):
                        row += [
                            *Taught(new, copy).scores(others),
                            Taught(old, copy).scores(olds)[0],
                        ]
                        refusals += refused
                found.append(row)
            before, was, after, error, now, partly, _, _ = np.mean(found, axis=0)
            figures = before, after, error, partly, was, now
            rows.append([f"{name}, {change}", *(f"{figure:.1f}" for figure in figures)])
            print(rows[-1], flush=True)
    header = [
        "Top-1 %",
        "Before",
        "Taught",
        "Its ECE",
        "Three classes taught",
        "Old images, before",
        "and after",
    ]
    publish(
        PAGE,
        "shifts",
        table(header, rows),
        f"{refusals} of the {2 * DRAWS * len(rows)} lessons were refused as harmful.",
    )


def _without(data: LabelledSet, label: int) -> LabelledSet:
    kept = data.subset(data.labels != label)
    classes = data.classes[:label] + data.classes[label + 1 :]
    return replace(kept, classes=classes, labels=kept.labels - (kept.labels > label))


def _head_without(task: str, model: str, size: int, label: int) -> edgetta.Bundle:
    train, val, _ = (_without(part, label) for part in splits(task))
    head = head_on(f"{task}-{size}-without-{label}", model, train, input_size=size, **PLAIN_HEAD)
    if not head.policies:
        head.calibrate(val, policy="temperature")
    return head


def _lessons_of(data: LabelledSet, label: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The photos of one class, alone and with two of each other class."""
    photos = photos_of(data.labels, [label], seed)
    others = photos_of(data.labels, np.delete(np.arange(len(data.classes)), label), seed)
    return photos, np.concatenate([photos, others.reshape(-1, PHOTOS)[:, :2].ravel()])


def added() -> None:
    rows = []
    for title, task, model, size in _HEADS:
        train, _, test = splits(task)
        found: dict[str, list[Any]] = {}
        features: list[np.ndarray] = []
        for seed in range(DRAWS):
            label = seed * len(train.classes) // DRAWS
            head = _head_without(task, model, size, label)
            order = np.array([*np.delete(np.arange(len(train.classes)), label), label])
            (photos, both), models = _lessons_of(train, label, seed), models_of(head.path)
            bank = Bank(models, test)
            guesses = {"before": order[(each := Taught(bank, head.path)).replay(each.policy).index]}
            for name, some in ("`teach`", photos), ("With two of each other class", both):
                with taught(head.path, train.subset(some), add=train.classes[label]) as (copy, _):
                    guesses[name] = order[(each := Taught(bank, copy)).replay(each.policy).index]
            features = features or [  # the backbone is the same in every draw
                (b := Bank(models, part))
                .outputs([Look(MAIN, FIRST)], b.rows, Inspect.FEATURES)
                .features[:, 0]
                for part in (train, test)
            ]
            known = np.union1d(np.flatnonzero(train.labels != label), photos)
            x, y = features[0][known], train.labels[known]
            means = unit_length(np.stack([unit_length(x)[y == c].mean(0) for c in sorted(order)]))
            guesses["Class means"] = (features[1] @ means.T).argmax(axis=1)
            heads = {"A new `finetune`": known, "On all its photos": np.arange(len(train))}
            for name, own in heads.items():
                fitted = HeadTrial(features[0][own], train.labels[own], len(order)).fit()
                guesses[name] = (features[1] @ fitted.weight.T + fitted.bias).argmax(axis=1)
            for name, guess in guesses.items():
                right, own = guess == test.labels, test.labels == label
                found.setdefault(name, []).append(
                    [100 * right[own].mean(), 100 * right[~own].mean()]
                )
        before = np.mean(found.pop("before"), axis=0)[1]
        for name, draws in found.items():
            recall, others = np.mean(draws, axis=0)
            rows.append([title, name, f"{recall:.1f}", f"{others - before:+.1f}"])
            print(rows[-1], flush=True)
    header = ["Data and model", "Method", "The new class's recall, %", "The other classes, points"]
    publish(PAGE, "added", table(header, rows))


def _beside_added(bundle: Path, data: LabelledSet, name: str) -> list[float]:
    with edgetta.load(bundle) as classifier:
        answers = [classifier.predict(data.image(at)) for at in range(len(data))]
    labels, truth = np.array([p.label for p in answers]), np.array(data.classes)[data.labels]
    right, taken = labels == truth, (labels == name) & np.array([p.accepted for p in answers])
    own = truth == name
    return [100 * each.mean() for each in (right[own], right[~own], taken[~own])]


def elsewhere() -> None:
    """Each class of `office` in turn is added from its webcam, and scored there in mixed order."""
    webcam, found = open_set(data_path("office/webcam")), dict[str, list[Any]]()
    for label, name in enumerate(webcam.classes):
        head = _head_without("office", R18, 160, label)
        photos, both = _lessons_of(webcam, label, label)
        rest = np.setdiff1d(range(len(webcam)), both)
        scored = webcam.subset(np.random.default_rng(label).permutation(rest))
        found.setdefault("None", []).append(_beside_added(head.path, scored, name))
        for title, lesson in ("Its five photos", photos), ("And two of each other class", both):
            with taught(head.path, webcam.subset(lesson), add=name) as (copy, _):
                found.setdefault(title, []).append(_beside_added(copy, scored, name))
    rows = [[title, *(f"{x:.1f}" for x in np.mean(each, axis=0))] for title, each in found.items()]
    header = ["Lesson", "Its recall, %", "The others' top-1, %", "Others accepted as it, %"]
    publish(PAGE, "elsewhere", table(header, rows))


def _timed_lesson(bundle: Path, lesson: Path) -> list[str]:
    """The whole command, the second time, when its passes are cached."""
    with tempfile.TemporaryDirectory() as folder:
        for name in "ab":
            copy = shutil.copytree(bundle, Path(folder, name))
            seconds, peak = command("teach", "--engine", copy, "--data", lesson)
    return [f"{seconds:.1f}", f"{peak:.0f}"]


def costs() -> None:
    aid, rows = tasks()["AID"], []
    noisy, lesson = aid.changes["noise"], WORK / "lesson.npz"
    some = evenly(noisy.labels, 50)
    np.savez(
        lesson,
        images=[noisy.image(at) for at in some],
        labels=noisy.labels[some],
        classes=noisy.classes,
    )
    rows.append(["ResNet-18, 30 classes", *_timed_lesson(aid.bundle, lesson)])
    if not (WORK / "teach-imagenet").exists():
        edgetta.Bundle.export(R18, WORK / "teach-imagenet", input_size=96)
    many, pixels = (
        edgetta.Bundle(WORK / "teach-imagenet"),
        first_images(data_path("cifar100-train.npz"), 2250)["images"],
    )
    if not many.policies:
        with many.load(policy="tta-4") as classifier:
            labels = np.array([p.index for p in classifier.predict_batch(pixels[:2000])])
        many.calibrate((pixels[:2000], labels), reject_unknown=True)
    with many.load(policy="tta-4") as classifier:  # its unsure labels are noise, and do harm
        answers = classifier.predict_batch(pixels[2000:])
    sure = np.argsort([-p.confidence for p in answers])[:50]
    np.savez(lesson, images=pixels[2000:][sure], labels=[answers[at].index for at in sure])
    rows.append(["ResNet-18, 1,000 classes", *_timed_lesson(many.path, lesson)])
    header = ["`teach` with 50 images, beyond their passes", "Seconds", "Peak MiB"]
    publish(PAGE, "costs", table(header, rows), f"{cpu_name()}, {os.cpu_count()} cores.")


if __name__ == "__main__":
    for section in sys.argv[1:] or ["shifts", "added", "elsewhere", "costs"]:
        globals()[section]()
