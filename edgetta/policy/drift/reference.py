"""What the drift alarm takes for usual, and the measures of one frame that are held to it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from edgetta.policy.checks import log_quality, unit_length

_USUAL_QUALITY = 1.25  # standard deviations, within which a picture is not odd at all
_CLEARLY_OLD = 3  # squared standard deviations, or four and a half times as likely


class DriftReference(NamedTuple):
    """Arrays, as they are stored in the bundle. The first three are as in `Checks`."""

    means: np.ndarray
    basis: np.ndarray
    known: np.ndarray
    usual: np.ndarray  # (classes,): the mean log distance of unseen images that got that label
    doubt: np.ndarray  # (classes,): the variance of that mean, in `spread` squared
    spread: np.ndarray  # the standard deviation about it
    copy_within: np.ndarray  # (classes,): the squared distance at which two frames are one
    usual_lead: np.ndarray  # as `usual`
    lead_spread: np.ndarray
    cameras: np.ndarray  # a row of weights for each
    usual_of_cameras: np.ndarray  # (cameras, 2): each measure's mean
    slight_shift: np.ndarray  # a mean cosine that is not drift, in the cosines' standard deviations
    taught_shifts: np.ndarray  # a row for each lesson: the mean of its gaps, each of unit length
    taught_left_over: np.ndarray  # the mean cosine that a taught camera may have without those
    qualities: np.ndarray  # (cameras and lessons, classes, 2): mean log contrast and sharpness
    quality_spread: np.ndarray  # (2,): the standard deviations about those
    usual_excess: np.ndarray  # as `usual`, for `quality_excess`
    excess_spread: np.ndarray
    empty_below: np.ndarray  # (classes,): the contrast under which a frame shows no object

    @staticmethod
    def from_stored(arrays: Mapping[str, np.ndarray]) -> "DriftReference":
        """A measure whose arrays a bundle lacks never sounds the alarm."""
        parts, classes = len(signs_of(arrays["basis"])), len(arrays["usual"])
        silent = {
            "usual_lead": np.zeros(classes),
            "lead_spread": np.array(np.inf),
            "cameras": np.zeros((1, parts + 1)),
            "usual_of_cameras": np.zeros((1, 2)),
            "slight_shift": np.array(0.0),
            "taught_shifts": np.zeros((0, parts), np.float32),
            "taught_left_over": np.array(np.inf),
            "qualities": np.zeros((1, classes, 2)),
            "quality_spread": np.ones(2),
            "usual_excess": np.zeros(classes),
            "excess_spread": np.array(np.inf),
            "empty_below": np.zeros(classes),
        }
        return DriftReference(**silent | dict(arrays))


def leads(logits: np.ndarray) -> np.ndarray:
    """Of the best logit over the mean of all. That over the next one is noisier, and hears less."""
    return logits.max(axis=1) - logits.mean(axis=1)


def contrast_and_sharpness(quality: np.ndarray) -> np.ndarray:
    return log_quality(quality)[:, :2]


def quality_gaps(
    labels: np.ndarray, quality: np.ndarray, qualities: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    """(cameras, pictures): the standard deviations from what is usual for each one's label."""
    gaps = (contrast_and_sharpness(quality) - qualities[:, labels]) / spread
    return np.hypot(gaps[..., 0], gaps[..., 1])


def quality_excess(pictures: np.ndarray) -> np.ndarray:
    """How far each lies past what is usual under the nearest camera, from its `quality_gaps`."""
    return np.maximum(0, pictures.min(axis=0) - _USUAL_QUALITY)


def distances(
    labels: np.ndarray, features: np.ndarray, means: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's squared distance to its label's mean, and its gap from that mean.

    A gap is followed by its parts along `basis`, whose squares count against its length.
    """
    gaps = unit_length(features) - means[labels]
    along = np.einsum("nf,rf->nr", gaps, basis)
    squares = np.einsum("nf,nf->n", gaps, gaps) - np.einsum("nr,nr->n", along, along)
    return np.maximum(squares, 1e-12), np.hstack([gaps, along])


def signs_of(basis: np.ndarray) -> np.ndarray:
    """With which each part of two gaps counts toward their product."""
    rank, width = basis.shape
    return np.repeat(np.array([1, -1], np.float32), [width, rank])


def camera_likeness(gaps: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """`gaps` are from `distances`. A camera has a weight for each of their parts, and a bias."""
    return np.einsum("nf,cf->nc", gaps, cameras[:, :-1]) + cameras[:, -1]


def likeliest_cameras(gaps: np.ndarray, cameras: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """Other changes can move features a little toward a taught camera, and it would excuse them.

    So a picture that is clearly the calibrated camera's must be as far along as the lesson was,
    and not only half way. `pictures` are from `quality_gaps`.
    """
    squares = pictures**2
    looks_old = squares[0] + _CLEARLY_OLD < squares[1:].min(axis=0, initial=np.inf)
    handicap = np.outer(looks_old, cameras[:, -1])
    return (camera_likeness(gaps, cameras) + handicap).argmax(axis=1)
