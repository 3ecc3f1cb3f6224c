"""Fitting what the drift alarm takes for usual. `policy.drift` explains the measures."""

import numpy as np

from edgetta.calibrate.problem import sample
from edgetta.calibrate.usual.classes import (
    LEAST_SAMPLES,
    error_of_means,
    fit_classes,
    samples_of_each,
)
from edgetta.data.folds import FOLDS, deal
from edgetta.data.sets import LabelledSet
from edgetta.imaging import change
from edgetta.imaging.boxes import Regions
from edgetta.imaging.frames import describe_array
from edgetta.imaging.prefetch import prefetch
from edgetta.policy.drift import DriftReference, distances, leads, needed_outputs, stand_ins
from edgetta.policy.schema import Policy
from edgetta.replay.bank import Replayer

_MOST_IMAGES = 6000
_PRIOR_IMAGES = 2  # a class's usual value is pulled toward all classes', as by this many images
_COPY = 0.35  # of the usual squared distance to a class's mean; two unrelated frames have twice it
_LEAST_SPREAD = 0.1  # of a distance or a lead, so that a very steady rig may still change a little


def fit_drift(
    source: Replayer,
    policy: Policy,
    rows: np.ndarray,
    settings: np.ndarray | None = None,
    has_features: bool = True,
) -> DriftReference | None:
    """None if there are too few images.

    `settings` numbers the cameras or lessons that the rows come from. None of them is to be drift.
    """
    some = sample(np.arange(len(rows)), _MOST_IMAGES)
    rows, settings = rows[some], np.zeros(len(some), int) if settings is None else settings[some]
    samples, truth, classes = source.data.samples[rows], source.data.labels[rows], source.classes
    if len(np.unique(samples)) < LEAST_SAMPLES:
        return None
    first = source.outputs(policy.looks[:1], rows, needed_outputs(has_features))
    logits = first.logits[:, 0]
    if has_features:
        features = first.features[:, 0]
    else:
        features = stand_ins(logits, first.quality[:, 0], _sketches(source.data, rows))
    labels, lead = logits.argmax(axis=1), leads(logits)
    fold, logs = deal(samples, truth, [1 / FOLDS] * FOLDS), np.full(len(rows), np.nan)
    for part in range(FOLDS):
        others = fold != part
        means, basis, known = fit_classes(features[others], truth[others], classes)
        held = ~others & known[labels]
        logs[held] = np.log(distances(labels[held], features[held], means, basis)[0])
        logs[held] -= error_of_means(samples[others], truth[others], classes)[labels[held]]
    scored = np.isfinite(logs)
    labels, logs, lead, settings = labels[scored], logs[scored], lead[scored], settings[scored]
    if len(np.unique(samples[scored])) < LEAST_SAMPLES:
        return None
    doubt = 1 / (samples_of_each(samples[scored], labels, classes) + _PRIOR_IMAGES)
    usual, allowed, spread = _usual(logs, labels, settings, doubt)
    usual += error_of_means(samples, truth, classes)
    lag, allowed_lag, lead_spread = _usual(-lead, labels, settings, doubt)  # a small lead is odd
    return DriftReference(
        *fit_classes(features, truth, classes),
        usual + allowed,
        doubt,
        np.array(max(spread, _LEAST_SPREAD)),
        _COPY * np.exp(usual),
        -(lag + allowed_lag),
        np.array(max(lead_spread, _LEAST_SPREAD * lead.mean(), 1e-12)),
    )


def _usual(
    values: np.ndarray, labels: np.ndarray, settings: np.ndarray, doubt: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """Each class's mean, how far the oddest setting lies over those, and the spread about them."""
    counts = np.maximum(1, np.bincount(labels, minlength=len(doubt)))
    own = np.bincount(labels, values - values.mean(), len(doubt)) / counts
    usual = values.mean() + own * (1 - _PRIOR_IMAGES * doubt)
    left = values - usual[labels]
    oddest = max(left[settings == each].mean() for each in np.unique(settings))
    return usual, max(0, oddest), np.sqrt(np.mean(left**2 / (1 - doubt[labels])))


def _sketches(data: LabelledSet, rows: np.ndarray) -> np.ndarray:
    images = prefetch(data.image, rows.tolist(), np.size)
    samples = (change.sample(Regions([describe_array(image)])) for image in images)
    return np.concatenate([change.sketch(each) for each in samples])
