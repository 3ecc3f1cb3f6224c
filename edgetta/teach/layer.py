"""Fitting the correction to one model's last layer, by logistic regression on three kinds of row.

- The lessons must get their labels.
- The calibration images must keep the answers that the model gave them. That holds the old
  behaviour better than their labels would, and it is why a lesson may cover only some classes.
  If they came after a lesson, they may be from its camera, so they keep the corrected answers.
- So must copies of those, moved as each lesson's features lie moved from their classes. Without
  them, whatever the new camera does would be learnt as a sign of the classes that were taught.
  A lesson of new classes and little else cannot show what its camera does, so that is guessed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgetta.calibrate.problem import sample
from edgetta.calibrate.temperature import fit_temperature
from edgetta.calibrate.usual.classes import class_means
from edgetta.data.axes import principal_axes
from edgetta.policy.correction import Correction, widened
from edgetta.replay.examples import Examples
from edgetta.replay.logistic import softmax_in_place, solve

_PENALTY = 0.03  # on the summed loss, for features of unit total variance
_MOST_WEIGHT = 3  # of a taught image, in old ones. More makes its class swallow its neighbours
_MOST_LEAD = 2  # of one class's lessons over the middle class's, for the same reason
_ADDED_PHOTOS = 50  # a new class with fewer weighs more than an old one, to leave it room
_MOST_ADDED_WEIGHT = 10
_MOVED_WEIGHT = 0.3
# A guessed camera keeps this share of the differences between images. And of what no mix of the old
# classes explains in its lesson, this share is put down to the camera. More would cost recall.
_GUESS_KEEPS, _GUESS_EXPLAINS = 0.7, 0.5
_LEAST_KEPT_OF_ONE = 0.3  # as measured on one class, where a shift can pass for shrinking
LEAST_TO_SHOW_A_CAMERA = 4  # images of old classes in a lesson
# These bound the time and the memory, where there are many classes.
_MOST_AXES, _MOST_WEIGHTS, _MOST_OLD_LOGITS = 256, 128_000, 1_500_000


class _Sightings(NamedTuple):
    image: np.ndarray
    logits: np.ndarray
    features: np.ndarray
    weight: np.ndarray

    def take(self, at: np.ndarray) -> "_Sightings":
        return _Sightings(*(column[at] for column in self))


class _Answers:
    """What the model makes of any row, with or without a correction, as calibrated shares."""

    def __init__(
        self, judged: _Sightings, labels: np.ndarray, classes: int, correction: Correction | None
    ) -> None:
        self._classes, self._correction = classes, correction
        self.temperature = fit_temperature(self._logits(judged), labels[judged.image])

    def of(self, rows: _Sightings) -> np.ndarray:
        answers = self._logits(rows) / np.float32(self.temperature)
        softmax_in_place(answers)
        return np.pad(answers, [(0, 0), (0, self._classes - answers.shape[1])])

    def _logits(self, rows: _Sightings) -> np.ndarray:
        if not self._correction:
            return rows.logits
        change = self._correction.change_in_bulk(rows.features)
        return widened(rows.logits, change.shape[1]) + change


def fit_correction(
    examples: Examples, model: str, classes: int, caution: float, current: Correction | None = None
) -> Correction:
    """`caution` multiplies the old classes' penalty. `current` is the correction in use."""
    rows = _looks_of(examples, model, classes)
    outputs, is_old = rows.logits.shape[1], examples.lesson[rows.image] == 0
    firsts = rows.take(np.unique(rows.image, return_index=True)[1])
    judged = (examples.lesson[firsts.image] == 0) & (examples.labels[firsts.image] < outputs)
    own = corrected = _Answers(firsts.take(judged), examples.labels, classes, None)
    if examples.after_lessons[examples.lesson == 0].any():
        corrected = _Answers(firsts.take(judged), examples.labels, classes, current)
    temperature = own.temperature
    old = sample(np.flatnonzero(is_old), _MOST_OLD_LOGITS // classes)
    parts = [rows.take(old), rows.take(~is_old)]
    targets = [_targets(examples, part, own, corrected) for part in parts]
    for answered, moved in _moved_copies(examples, firsts, _MOST_OLD_LOGITS // classes):
        parts.append(moved)
        targets.append(_targets(examples, answered, own, corrected))
    rows = _Sightings(*map(np.concatenate, zip(*parts, strict=True)))
    penalties = _PENALTY * np.where(np.arange(classes) < outputs, caution, 1)
    start = widened(rows.logits, classes) / np.float32(temperature)
    weight, bias = _regress(rows, start, np.concatenate(targets), penalties, outputs)
    return Correction(*((temperature * each).astype(np.float32) for each in (weight, bias)))


def _looks_of(examples: Examples, model: str, classes: int) -> _Sightings:
    """A row for each look at each image. An image's looks share its weight."""
    seen = [each for key, each in examples.looks.items() if key.look.model == model]
    image = np.concatenate([each.rows for each in seen])
    logits = np.concatenate([each.logits for each in seen])
    features = np.concatenate([each.features for each in seen], dtype=np.float32)
    is_old, labels = examples.lesson == 0, examples.labels
    old, taught = (np.bincount(labels[kind], minlength=classes) for kind in (is_old, ~is_old))
    has_lessons, taught, added = taught > 0, np.maximum(1, taught), slice(logits.shape[1], None)
    totals = np.clip(old, taught, _MOST_WEIGHT * taught)
    if has_lessons.any():
        totals = np.minimum(totals, _MOST_LEAD * np.median(totals[has_lessons]))
    by_class = totals / taught
    boost = np.clip(_ADDED_PHOTOS / (taught + old)[added], 1, _MOST_ADDED_WEIGHT)
    by_class[added] = np.maximum(1, boost * old[old > 0].mean() / (taught + old)[added])
    weight = np.where(is_old, 1, by_class[labels])[image] / np.bincount(image)[image]
    return _Sightings(image, logits, features, weight)


def _targets(
    examples: Examples, rows: _Sightings, own: _Answers, corrected: _Answers
) -> np.ndarray:
    targets, labels = own.of(rows), examples.labels[rows.image]
    if (later := examples.after_lessons[rows.image]).any():
        targets[later] = corrected.of(rows.take(later))
    by_label = np.flatnonzero((examples.lesson[rows.image] > 0) | (labels >= rows.logits.shape[1]))
    targets[by_label] = 0
    targets[by_label, labels[by_label]] = 1
    return targets


def _moved_copies(
    examples: Examples, firsts: _Sightings, most: int
) -> Iterator[tuple[_Sightings, _Sightings]]:
    """The rows whose answers to give, and old rows where a lesson's camera would put them.

    That is nearer each other, and shifted. A guess is no reason to change the old classes, so its
    rows need only keep the answers that they get there.
    """
    lesson, labels = examples.lesson[firsts.image], examples.labels[firsts.image]
    both, is_old = np.hstack([firsts.features, firsts.logits]), lesson == 0
    counts = np.bincount(labels[is_old], minlength=labels.max() + 1)
    means = class_means(both[is_old], labels[is_old], len(counts))
    comparable, width = ~is_old & (counts[labels] > 0), firsts.features.shape[1]

    def measured(number: int) -> tuple[float, np.ndarray]:
        taught = comparable & (lesson == number)
        usual, kept = means[labels[taught]], 1.0
        # One class has no others in its lesson to lie apart from, so the old ones stand in.
        several = len(np.unique(labels[taught])) > 1
        centre = (usual if several else both[is_old]).mean(axis=0)[:width]
        if (apart := usual[:, :width] - centre).any():
            along = np.vdot(apart, firsts.features[taught] - centre)
            kept = np.clip(along / np.vdot(apart, apart), 0 if several else _LEAST_KEPT_OF_ONE, 1)
        return kept, (both[taught] - kept * usual).mean(axis=0)

    def guessed(number: int) -> tuple[float, np.ndarray]:
        centre = both[is_old].mean(axis=0)
        apart, gaps = means[counts > 0] - centre, both[~comparable & (lesson == number)] - centre
        gaps -= np.linalg.lstsq(apart[:, :width].T, gaps[:, :width].T, rcond=1e-3)[0].T @ apart
        shift = _GUESS_EXPLAINS * _shared_part(gaps[:, :width]) * gaps.mean(axis=0)
        return _GUESS_KEEPS, (1 - _GUESS_KEEPS) * centre + shift

    old = sample(np.flatnonzero(is_old), most)
    compared, sizes = np.unique(lesson[comparable], return_counts=True)
    unclear = np.setdiff1d(lesson[~is_old & ~comparable], compared[sizes >= LEAST_TO_SHOW_A_CAMERA])
    for numbers, camera in (compared, measured), (unclear, guessed):
        for at, (kept, shift) in enumerate(map(camera, numbers)):
            some = old[at :: len(numbers)]
            both_moved, weight = kept * both[some] + shift, np.full(len(some), _MOVED_WEIGHT)
            features, logits = np.hsplit(both_moved, [width])
            moved = _Sightings(firsts.image[some], logits, features, weight)
            yield firsts.take(some) if camera is measured else moved, moved


def _shared_part(rows: np.ndarray) -> float:
    """How far along their mean the next such row will lie. The rest of it is these rows' noise."""
    mean = rows.mean(axis=0)
    noise = rows.var(axis=0).sum() / max(1, len(rows) - 1)
    return float(1 - noise / max(noise, mean @ mean, 1e-12))


def _regress(
    rows: _Sightings, start: np.ndarray, targets: np.ndarray, penalties: np.ndarray, outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the bias to add to the logits `start`."""
    total, classes = rows.weight.sum(), len(penalties)
    shares = (rows.weight / total).astype(np.float32)
    mean = shares @ rows.features
    variances, axes = principal_axes((rows.features - mean) * np.sqrt(shares)[:, None])
    whole, count = variances.sum() or 1.0, min(_MOST_AXES, max(64, _MOST_WEIGHTS // classes))
    axes, variances = (axes[:count] / np.sqrt(whole)).astype(np.float32), variances[:count] / whole
    x = np.column_stack([(rows.features - mean) @ axes.T, np.ones(len(shares), np.float32)])
    each = np.tile(penalties / total, (x.shape[1], 1))
    each[-1, outputs:] = 0  # a new class's bias

    def loss(logits: np.ndarray) -> float:
        logits += start
        of_targets = np.einsum("nc,nc->n", logits, targets)
        found = float(shares @ (softmax_in_place(logits) - of_targets))
        logits -= targets
        logits *= shares[:, None]
        return found

    fitted = solve(x, loss, np.append(variances, 1), each, np.zeros(each.shape), 1e-5)
    weight = fitted[:-1].T @ axes
    return weight, fitted[-1] - weight @ mean
