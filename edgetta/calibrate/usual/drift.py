"""Fitting what the drift alarm takes for usual. `policy.drift.monitor` explains the measures."""

from typing import NamedTuple

import numpy as np

from edgetta.calibrate.problem import sample
from edgetta.calibrate.usual.cameras import (
    from_before,
    newness,
    only_hard,
    taught_shifts,
    tell_apart,
)
from edgetta.calibrate.usual.classes import (
    LEAST_SAMPLES,
    error_of_means,
    fit_classes,
    samples_of_each,
)
from edgetta.calibrate.usual.pictures import empty_below, fit_qualities
from edgetta.data.folds import FOLDS, deal
from edgetta.data.sets import LabelledSet
from edgetta.errors import EdgettaError
from edgetta.imaging import change
from edgetta.imaging.boxes import Regions
from edgetta.imaging.frames import describe_array
from edgetta.imaging.prefetch import prefetch
from edgetta.policy.drift.reference import (
    DriftReference,
    camera_likeness,
    distances,
    leads,
    quality_excess,
    quality_gaps,
    signs_of,
)
from edgetta.policy.drift.stand_ins import needed_outputs, stand_ins
from edgetta.policy.schema import Policy
from edgetta.replay.bank import Replayer

_MOST_IMAGES = 6000
_PRIOR_IMAGES = 2  # a class's usual value is pulled toward all classes', as by this many images
_COPY = 0.35  # of the usual squared distance to a class's mean; two unrelated frames have twice it
_LEAST_SPREAD = 0.1  # of a distance or a lead, so that a very steady rig may still change a little
_LEAST_EXCESS_SPREAD = 0.5  # the same, where no picture has any `quality_excess`
_SLIGHT_SHIFT = 0.15  # over what light that is a quarter dimmer gives
_SLIGHT_SHIFT_OF_STAND_INS = 0.7  # since they measure the light itself
SAMPLES_OF_A_CLASS = 3  # on the mean, for a promise; with two, the alarm can miss even heavy noise


class _Images(NamedTuple):
    """A row for each."""

    features: np.ndarray
    quality: np.ndarray
    labels: np.ndarray  # that the model gave them
    truth: np.ndarray
    samples: np.ndarray
    cameras: np.ndarray


class _Usual(NamedTuple):
    """Of one measure."""

    of_classes: np.ndarray
    of_cameras: np.ndarray  # added to that, for the camera that a frame looks most like
    spread: float


def can_guard_a_promise(data: LabelledSet, rows: np.ndarray) -> bool:
    """Whether each class's mean would be known well enough for the alarm to see a change."""
    counts = samples_of_each(data.samples[rows], data.labels[rows], len(data.classes))
    return bool(counts[counts > 0].mean() >= SAMPLES_OF_A_CLASS)


def too_few_for_an_alarm() -> EdgettaError:
    return EdgettaError(
        "These images are too few for a drift alarm, so the policy could not notice frames that "
        "its promise does not hold for.",
        f"Give at least {LEAST_SAMPLES} independent images that are not their class's only one, "
        f"and a mean of {SAMPLES_OF_A_CLASS} of each class. Or ask for no promise.",
    )


def fit_drift(
    source: Replayer,
    policy: Policy,
    rows: np.ndarray,
    cameras: np.ndarray | None = None,
    has_features: bool = True,
) -> DriftReference | None:
    """None if there are too few images.

    `cameras` numbers the cameras that the rows come from, with 0 for the calibrated one. None of
    them is to be drift.
    """
    some = sample(np.arange(len(rows)), _MOST_IMAGES)
    cameras = np.zeros(len(rows), int) if cameras is None else cameras
    rows, cameras = rows[some], np.unique(cameras[some], return_inverse=True)[1]
    samples, truth, classes = source.data.samples[rows], source.data.labels[rows], source.classes
    # A few images of another camera would teach the classes to overlook what tells it apart.
    old = cameras == 0
    if len(np.unique(samples[old])) < LEAST_SAMPLES:
        return None
    first = source.outputs(policy.looks[:1], rows, needed_outputs(has_features))
    logits, quality = first.logits[:, 0], first.quality[:, 0]
    if has_features:
        features = first.features[:, 0]
    else:
        features = stand_ins(logits, quality, _sketches(source.data, rows))
    labels, lead = logits.argmax(axis=1), leads(logits)
    logs, likeness, excess = _held_out(
        _Images(features, quality, labels, truth, samples, cameras), classes
    )
    means, basis, known = fit_classes(features[old], truth[old], classes)
    qualities, quality_spread = fit_qualities(quality, truth, cameras, classes)
    empty = empty_below(qualities[0], known)
    scored = np.isfinite(logs) & (quality[:, 0] >= empty[labels])
    if len(np.unique(samples[scored & old])) < LEAST_SAMPLES:
        return None
    new = newness(likeness[scored], logits[scored], cameras[scored])
    if (stale := np.flatnonzero(scored)[from_before(new, cameras[scored], truth[scored])]).size:
        rows, cameras = np.delete([rows, cameras], stale, axis=1)
        return fit_drift(source, policy, rows, cameras, has_features)
    squares, gaps = distances(labels, features, means, basis)
    shifts = taught_shifts(gaps / np.sqrt(squares[:, None]), cameras, samples, signs_of(basis))
    real = np.setdiff1d(cameras, only_hard(new, cameras[scored]))
    scored &= np.isin(cameras, real)
    weights = tell_apart(gaps, cameras, scored, signs_of(basis))[real]
    like, cameras = likeness[:, real].argmax(axis=1), np.searchsorted(real, cameras)
    doubt = 1 / (samples_of_each(samples[scored], labels[scored], classes) + _PRIOR_IMAGES)
    kinds = labels[scored], like[scored], cameras[scored], len(weights), doubt
    distance = _usual(logs[scored], *kinds)
    lag = _usual(-lead[scored], *kinds)  # a small lead is odd
    picture = _usual(excess[scored], *kinds)
    usual = distance.of_classes + error_of_means(samples[old], truth[old], classes)
    spreads = np.maximum([distance.spread, lag.spread], _LEAST_SPREAD * np.array([1, lead.mean()]))
    spreads = np.maximum(spreads, 1e-12)
    of_cameras = np.column_stack([distance.of_cameras, lag.of_cameras]) / spreads
    return DriftReference(
        means,
        basis,
        known,
        usual,
        doubt,
        np.array(spreads[0]),
        _COPY * np.exp(usual),
        -lag.of_classes,
        np.array(spreads[1]),
        weights,
        of_cameras,
        np.array(_SLIGHT_SHIFT if has_features else _SLIGHT_SHIFT_OF_STAND_INS),
        *shifts,
        qualities,
        quality_spread,
        picture.of_classes + max(0, picture.of_cameras.max()),  # under any camera
        np.array(max(_LEAST_EXCESS_SPREAD, picture.spread)),
        empty,
    )


def _held_out(images: _Images, classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each image's log distance, `camera_likeness` and `quality_excess`, by a fit to the others.

    The distance is NaN if they lack the class of its label.
    """
    features, quality, labels, truth, samples, cameras = images
    fold, logs = deal(samples, truth, [1 / FOLDS] * FOLDS), np.full(len(labels), np.nan)
    likeness, excess = np.zeros((len(labels), cameras.max() + 1)), np.zeros(len(labels))
    for part in range(FOLDS):
        others = fold != part
        old = others & (cameras == 0)
        means, basis, known = fit_classes(features[old], truth[old], classes)
        squares, gaps = distances(labels, features, means, basis)
        held = ~others & known[labels]
        error = error_of_means(samples[old], truth[old], classes)
        logs[held] = (np.log(squares) - error[labels])[held]
        weights = tell_apart(gaps, cameras, others, signs_of(basis))
        likeness[held] = camera_likeness(gaps[held], weights)
        fitted = fit_qualities(quality[others], truth[others], cameras[others], classes)
        excess[held] = quality_excess(quality_gaps(labels[held], quality[held], *fitted))
    return logs, likeness, excess


def _usual(
    values: np.ndarray,
    labels: np.ndarray,
    like: np.ndarray,
    cameras: np.ndarray,
    camera_count: int,
    doubt: np.ndarray,
) -> _Usual:
    """The calibrated camera's images stay usual on the mean, however hard the lessons are."""
    old = cameras == 0
    mean = values[old].mean()
    taught = ~old & (like > 0)
    counts = np.bincount(like[taught], minlength=camera_count) + _PRIOR_IMAGES
    of_cameras = np.bincount(like[taught], values[taught] - mean, camera_count) / counts
    of_cameras[0] = -of_cameras[like[old]].sum() / (np.sum(like[old] == 0) + _PRIOR_IMAGES)
    left = values - mean - of_cameras[like]
    centred = left - (np.bincount(cameras, left) / np.maximum(1, np.bincount(cameras)))[cameras]
    counts = np.maximum(1, np.bincount(labels, minlength=len(doubt)))
    of_classes = np.bincount(labels, centred, len(doubt)) / counts * (1 - _PRIOR_IMAGES * doubt)
    spread = np.sqrt(np.mean((left - of_classes[labels]) ** 2 / (1 - doubt[labels])))
    return _Usual(mean + of_classes, of_cameras, spread)


def _sketches(data: LabelledSet, rows: np.ndarray) -> np.ndarray:
    images = prefetch(data.image, rows.tolist(), np.size)
    samples = (change.sample(Regions([describe_array(image)])) for image in images)
    return np.concatenate([change.sketch(each) for each in samples])
