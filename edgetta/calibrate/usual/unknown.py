"""Fitting the checks for unknown objects and bad frames, from known images alone."""

import math
from dataclasses import replace

import numpy as np

from edgetta.calibrate.usual.classes import LEAST_SAMPLES, class_means, error_of_means, fit_classes
from edgetta.data.folds import FOLDS, deal
from edgetta.errors import EdgettaError
from edgetta.imaging.quality import Inspect
from edgetta.policy.checks import Checks, Inspection, combine, log_quality, measure
from edgetta.policy.schema import Policy
from edgetta.replay.bank import Replayer, chunks

_RARE = 0.7  # of the mean class's images
_MOST_RANKED = 1000
_LEAST_QUALITY_SPREAD = 0.15  # so that a rig with very steady light may still drift a little
_LEAST_CONTRAST = 0.5  # grey levels
# Ordinary contrast and sharpness earn a frame nothing, since most unknown objects have them too.
_LEAST_ODDNESS = np.array(0.0)


def fit_checks(
    bank: Replayer, policy: Policy, rows: np.ndarray, share: float
) -> tuple[Checks, Inspection]:
    """Checks that give up `share` of known frames, and their verdict on each of `rows`.

    Each image is scored by a fit on the other folds, since a fit finds its own images usual.
    """
    samples, labels = bank.data.samples[rows], bank.data.labels[rows]
    fold, counted = _folds(samples, labels)
    if (count := len(np.unique(samples[counted]))) < LEAST_SAMPLES:
        raise EdgettaError(
            f"--reject-unknown needs at least {LEAST_SAMPLES} independent images to fit on, and "
            f"has {count}. A group counts once, and a class's only image or group does not count.",
            "Add images; a few hundred are best, with several of each class.",
        )
    outputs = bank.outputs(policy.looks[:1], rows, Inspect.FEATURES_AND_QUALITY)
    logits, features, quality = (each[:, 0] for each in outputs[:3])
    nearest, signs = np.zeros(len(rows), int), np.zeros((len(rows), 3))
    for part in range(FOLDS):
        others = fold != part
        fitted = (
            *fit_classes(features[others], labels[others], bank.classes),
            *_fit_quality(quality[others], labels[others], bank.classes),
        )
        error = _error_of_means(samples[others], labels[others], bank.classes)
        for some in chunks(np.flatnonzero(~others), features.shape[1]):
            nearest[some], signs[some] = measure(
                logits[some], features[some], quality[some], *fitted
            )
            signs[some] -= error[nearest[some]]
    median, high = np.quantile(signs[counted], [0.5, 1 - share / 2], axis=0)
    offsets = median + _allowances(signs[counted], labels[counted], bank.classes)
    spread = np.maximum(1e-6, high - median)
    all_scores = combine((signs - offsets[nearest]) / spread, _LEAST_ODDNESS)
    scores = all_scores[counted]
    ranking = np.quantile(scores, np.linspace(0, 1, min(len(scores), _MOST_RANKED)))
    floor = np.quantile(bank.replay(policy, rows).confidence, share)
    checks = Checks(
        *fit_classes(features, labels, bank.classes),
        *_fit_quality(quality, labels, bank.classes),
        offsets + _error_of_means(samples, labels, bank.classes),
        spread,
        ranking,
        np.array(np.inf),
        _usable(quality, labels),
        np.array(floor),
        _LEAST_ODDNESS,
    )
    # Bad frames count toward the share.
    bad = checks.verdict(scores, quality[counted]).reason > 0
    ranked = np.sort(scores[~bad])[::-1]
    allowed = max(0, math.floor(share * (len(scores) + 1)) - 1 - int(bad.sum()))
    checks = replace(checks, limit=np.array(ranked[allowed] if len(ranked) else np.inf))
    return checks, checks.verdict(all_scores, quality)


def _fit_quality(
    quality: np.ndarray, labels: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    values = log_quality(quality)
    means = class_means(values, labels, classes)
    return means, np.maximum(_LEAST_QUALITY_SPREAD, (values - means[labels]).std(axis=0))


def _error_of_means(samples: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """(classes, 3): only the first sign is a distance."""
    return np.outer(error_of_means(samples, labels, classes), [1, 0, 0])


def _allowances(signs: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """(classes, 3): how much more unusual than the others a rare class's own frames may be.

    The model knows it less well, so it would lose the most frames. Common classes get none, since
    every allowance also lets unknown objects in.
    """
    counts, allowances = np.bincount(labels, minlength=classes), np.zeros((classes, 3))
    for label in np.flatnonzero((counts > 0) & (counts < _RARE * counts[counts > 0].mean())):
        own, others = (
            np.quantile(signs[rows], 0.9, axis=0) for rows in (labels == label, labels != label)
        )
        allowances[label] = np.maximum(0, own - others)
    return allowances


def _usable(quality: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The lowest and highest quality of a usable frame: a little past nearly all of these images,
    and past most of every class's, so that a rare class that is smooth or dark is not bad."""
    ranges = [np.quantile(quality, [0.005, 0.995], axis=0)]
    ranges += [
        np.quantile(quality[labels == label], [0.1, 0.9], axis=0) for label in np.unique(labels)
    ]
    (contrast, sharpness, _), (_, noisiest, clipped) = (
        np.min(ranges, axis=(0, 1)),
        np.max(ranges, axis=(0, 1)),
    )
    low = max(_LEAST_CONTRAST, 0.5 * contrast), 0.75 * sharpness, 0
    return np.array([low, (np.inf, 1.1 * noisiest, clipped + 0.25 * (1 - clipped))])


def _folds(samples: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's fold, and whether the other folds have its class.

    A class's only image or clip is an unknown object to the fit that scores it. It should have no
    say in any limit, since one that was wide enough for it would let other unknown objects in.
    """
    fold, counted = deal(samples, labels, [1 / FOLDS] * FOLDS), np.zeros(len(labels), bool)
    for part in range(FOLDS):
        counted |= (fold == part) & np.isin(labels, labels[fold != part])
    return fold, counted
