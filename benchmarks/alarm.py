"""The drift alarm: python -m benchmarks.alarm [quiet waits watching]"""

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import edgetta
from benchmarks.publish import publish, table
from benchmarks.setups import SETUPS, data_path, images, signs_bundle, splits
from benchmarks.teaching import DRAWS, PAGE, calibrated_copy, models_of, spoilt, tasks
from edgetta.calibrate.usual.drift import fit_drift
from edgetta.data.sets import LabelledSet, open_set
from edgetta.host import cpu_name
from edgetta.imaging.boxes import Regions
from edgetta.imaging.change import sample
from edgetta.imaging.files import read_image
from edgetta.imaging.frames import describe_array
from edgetta.imaging.quality import Inspect
from edgetta.policy.drift.monitor import LEAST_AT_ONCE, DriftMonitor
from edgetta.policy.drift.reference import DriftReference
from edgetta.policy.looks import Outputs
from edgetta.replay.bank import Bank

_ORDERS, _IN_VIEW = 10, (1, 2, 4, 8, 20)
_BEFORE, _CHANGED = 200, 290  # objects; the webcam has no more


class Frames(NamedTuple):
    """What the alarm is given of some frames, from cached passes."""

    logits: np.ndarray
    features: np.ndarray
    quality: np.ndarray
    samples: np.ndarray

    def take(self, rows: np.ndarray) -> "Frames":
        return Frames(*(each[rows] for each in self))


class Watched:
    """A calibrated bundle's alarm, and the one that it would have if it had no features."""

    def __init__(self, bundle: Path, val: LabelledSet) -> None:
        self._models = models_of(bundle)
        self._policy, fitted = self._models.policy(None)
        bank = Bank(self._models, val)
        featureless = fit_drift(bank, self._policy, bank.rows, has_features=False)
        assert fitted and fitted.drift and featureless
        self._references = DriftReference(**self._models.bundle.arrays(fitted.drift)), featureless

    def frames(self, data: LabelledSet) -> Frames:
        bank = Bank(self._models, data)
        first = bank.outputs(self._policy.looks[:1], bank.rows, Inspect.FEATURES_AND_QUALITY)
        samples = [sample(Regions([describe_array(data.image(at))])) for at in range(len(data))]
        return Frames(*first[:3], np.concatenate(samples))

    def scores(self, *parts: Frames) -> np.ndarray:
        """(2, frames): each alarm's score after each frame."""
        logits, features, quality, samples = map(np.concatenate, zip(*parts, strict=True))
        found = np.zeros((2, len(logits)))
        for scores, reference, own in zip(found, self._references, (features, None), strict=True):
            monitor = DriftMonitor(reference)
            for at in range(len(logits)):
                one = slice(at, at + 1)
                first = Outputs(logits[one], own if own is None else own[one], quality[one])
                monitor.add(first, samples[one].__getitem__)
                scores[at] = monitor.score
        return found


@cache
def watched() -> dict[str, tuple[Watched, LabelledSet]]:
    """With each one's clean test set."""
    vals = [splits("office").val]
    vals += [images(SETUPS[name], "val") for name in ("resnet18-aid", "resnet56-cifar10")]
    found = {
        name: (Watched(task.bundle, val), task.old)
        for (name, task), val in zip(tasks().items(), vals, strict=True)
    }
    val, test = (data_path(f"signs-{part}.npz") for part in ("val", "test"))
    signs = calibrated_copy(signs_bundle(), "teach-signs", val, budget=1)
    return found | {"Road signs": (Watched(signs, open_set(val)), open_set(test))}


def _odd_object(side: int, waved: bool, random: np.random.Generator) -> Iterator[np.ndarray]:
    """An unrelated photo with sensor noise. It is shaken by a hundredth of its side, or waved."""
    path = random.choice(np.array(sorted(data_path("imagenet-sample").glob("*/*"))))
    photo, speeds = Image.fromarray(read_image(path)).resize((500, 500)), random.uniform(1, 5, 3)
    for at in range(1000):
        swing = np.sin(speeds * at / 20) if waved else np.zeros(3)
        x, y = 50 + 45 * swing[:2] + random.uniform(-2, 2, 2)
        turned = photo.rotate(5 * swing[2], Image.Resampling.BILINEAR)
        frame = np.asarray(turned.resize((side, side), box=(x, y, x + 400, y + 400)))
        yield (frame + random.normal(0, 2, frame.shape)).clip(0, 255).astype(np.uint8)


def _taking_turns(tracks: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """The rows of all tracks, which come in a random order, with about `count` in view at once."""
    _, firsts, track, lengths = np.unique(tracks, True, True, True)
    starts = random.permutation(len(lengths)) * lengths.mean() / count
    return np.argsort(starts[track] + np.arange(len(tracks)) - firsts[track], kind="stable")


def _highest(runs: list[np.ndarray]) -> str:
    return "{:.2f} / {:.2f}".format(*np.hstack(runs).max(axis=1))


def quiet() -> None:
    random, rows = np.random.default_rng(0), []
    for name, (alarm, test) in watched().items():
        clean, side, odd = alarm.frames(test), test.image(0).shape[0], []
        orders = [np.arange(len(test))]
        if test.states_groups:
            orders += [_taking_turns(test.samples, n, random) for n in _IN_VIEW * _ORDERS]
        else:
            orders += [random.permutation(len(test)) for _ in range(_ORDERS)]
        pairs = [random.choice(np.unique(test.labels), 2, replace=False) for _ in range(20)]
        two = [orders[1][np.isin(test.labels[orders[1]], pair)] for pair in pairs]
        for waved in (False, True) * 2:
            frames = np.array(list(_odd_object(side, waved, random)))
            seen = alarm.frames(open_set((frames, np.zeros(len(frames), int))))
            odd += [alarm.scores(seen), alarm.scores(clean.take(orders[1][:100]), seen)]
        runs = [[alarm.scores(clean.take(at)) for at in x] for x in (orders[:1], orders[1:], two)]
        rows.append([name, *map(_highest, [*runs, odd])])
        print(rows[-1], flush=True)
    header = ["Highest score", "Clean, in order", "In other orders", "Two classes", "An odd object"]
    publish(PAGE, "quiet", table(header, rows))


def _changes(name: str, test: LabelledSet) -> dict[str, LabelledSet]:
    found = {} if name not in tasks() else dict(tasks()[name].changes)
    found.pop("no change", None)
    if name != "Office":  # whose model loses little to these
        found |= {"warm light": spoilt(test, "warm", 0.3), "no colour": spoilt(test, "grey")}
    if name == "CIFAR-10":
        found["upside down"] = spoilt(test, "turned")
        found["other objects"] = open_set(data_path("cifar100-test.npz"))
    return found


def _objects(data: LabelledSet, count: int, random: np.random.Generator) -> list[np.ndarray]:
    """Each one's rows. They come round again if there are too few."""
    order = np.resize(random.permutation(np.unique(data.samples)), count)
    return [np.flatnonzero(data.samples == each) for each in order]


def _wait(alarm: Watched, before: list[Frames], after: list[Frames]) -> np.ndarray:
    """How many of the objects `after` each alarm takes."""
    ends = np.cumsum([len(each.logits) for each in after])
    sounds = alarm.scores(*before, *after)[:, -ends[-1] :] > 1
    objects = 1 + np.searchsorted(ends, sounds.argmax(axis=1), "right")
    return np.where(sounds.any(axis=1), objects, np.inf)


def waits() -> None:
    random, rows = np.random.default_rng(0), []
    for name, (alarm, test) in watched().items():
        clean = alarm.frames(test)
        for change, data in _changes(name, test).items():
            changed, counts = alarm.frames(data), []
            for _ in range(DRAWS):
                old = [clean.take(at) for at in _objects(test, _BEFORE + 2 * _CHANGED, random)]
                new = [changed.take(at) for at in _objects(data, _CHANGED, random)]
                turns = zip(new, old[_BEFORE::2], old[_BEFORE + 1 :: 2], strict=True)
                mixed = [each for three in turns for each in three]
                counts.append([_wait(alarm, old[:_BEFORE], each) for each in (new, mixed)])
            top_1 = f"{_top_1(clean, test):.0f} to {_top_1(changed, data):.0f}"
            top_1 = top_1 if data.classes == test.classes else ""
            slowest = (
                " / ".join(f"{x:.0f}" if x < np.inf else "none" for x in pair)
                for pair in np.max(counts, axis=0)
            )
            rows.append([f"{name}, {change}", top_1, *slowest])
            print(rows[-1], flush=True)
    header = ["Change", "Top-1 %", "Objects until the alarm", "If one in three changes"]
    publish(PAGE, "waits", table(header, rows))


def _top_1(frames: Frames, data: LabelledSet) -> float:
    return 100 * float(np.mean(frames.logits[:, 0].argmax(axis=1) == data.labels))


def watching() -> None:
    """The same frames with the alarm and without. It works on several at once, so a mean counts."""
    aid, count = tasks()["AID"], 100 * LEAST_AT_ONCE
    frames, times = [aid.old.image(at) for at in range(count)], np.zeros((count, 2))
    with edgetta.load(aid.bundle, "cpu", max_passes=1) as classifier:
        answerer = classifier._answerer
        monitors = answerer.drift, None
        for at, frame in enumerate(frames):
            for turn in (0, 1)[:: 1 - 2 * (at // LEAST_AT_ONCE % 2)]:
                answerer.drift = monitors[turn]
                times[at, turn] = classifier.predict(frame).elapsed_ms
    extra = np.median((times[:, 0] - times[:, 1]).reshape(-1, LEAST_AT_ONCE), axis=0)
    bare = np.median(times[:, 1])
    publish(
        PAGE,
        "watching",
        f"Watching adds a mean of {extra.mean():.2f} ms to a ResNet-18 pass of {bare:.1f} ms, or "
        f"{extra.mean() / bare:.1%}. One frame in {LEAST_AT_ONCE} bears most of that: "
        f"{extra.max():.1f} ms. {cpu_name()}, {os.cpu_count()} cores.",
    )


if __name__ == "__main__":
    for section in sys.argv[1:] or ["quiet", "waits", "watching"]:
        globals()[section]()
