"""Fitting what the drift alarm takes for usual. `policy.drift` explains the measure."""

import numpy as np

from edgetta.calibrate.problem import sample
from edgetta.calibrate.usual.classes import (
    LEAST_SAMPLES,
    error_of_means,
    fit_classes,
    samples_of_each,
)
from edgetta.data.folds import FOLDS, deal
from edgetta.policy.drift import DriftReference, distances, needed_outputs, watched
from edgetta.policy.schema import Policy
from edgetta.replay.bank import Replayer

_MOST_IMAGES = 6000
_PRIOR_IMAGES = 2  # a class's usual value is pulled toward all classes', as by this many images
_COPY = (
    0.25  # of the usual squared distance to the class's mean; two unrelated frames have twice it
)
_LEAST_SPREAD = 0.1  # so that a rig with very steady light may still change a little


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
    labels, features = watched(source.outputs(policy.looks[:1], rows, needed_outputs(has_features)))
    fold, logs = deal(samples, truth, [1 / FOLDS] * FOLDS), np.full(len(rows), np.nan)
    for part in range(FOLDS):
        others = fold != part
        means, basis, known = fit_classes(features[others], truth[others], classes)
        held = ~others & known[labels]
        logs[held] = distances(labels[held], features[held], means, basis)[0]
        logs[held] -= error_of_means(samples[others], truth[others], classes)[labels[held]]
    scored = np.isfinite(logs)
    labels, logs, settings = labels[scored], logs[scored], settings[scored]
    if len(np.unique(samples[scored])) < LEAST_SAMPLES:
        return None
    counts = samples_of_each(samples[scored], labels, classes)
    own = np.bincount(labels, logs - logs.mean(), classes) / np.maximum(
        1, np.bincount(labels, minlength=classes)
    )
    usual = logs.mean() + own * counts / (counts + _PRIOR_IMAGES)
    left = logs - usual[labels]
    doubt = 1 / (counts + _PRIOR_IMAGES)
    spread = max(_LEAST_SPREAD, np.sqrt(np.mean(left**2 / (1 - doubt[labels]))))
    oddest = max(left[settings == each].mean() for each in np.unique(settings))
    usual += error_of_means(samples, truth, classes)
    return DriftReference(
        *fit_classes(features, truth, classes),
        usual + max(0, oddest),
        doubt,
        np.array(spread),
        _COPY * np.exp(usual),
    )
