"""Telling the cameras that `teach` has added from the one that was calibrated on, which is 0."""

import numpy as np

_AS_HARD = 10  # old images that each image of a lesson is compared with
_LEAST_APART = 0.65  # the share of those comparisons that must show its camera; chance gives a half
_LOOKS_OLD = 0.6  # the same share, for a lesson's images that are not clearly new
_CLEARLY_MORE = 3  # standard deviations
MOST_LACKING = 0.2  # of the classes, in the images that are to vouch for a camera


def tell_apart(
    gaps: np.ndarray, cameras: np.ndarray, rows: np.ndarray, signs: np.ndarray
) -> np.ndarray:
    """`DriftReference.cameras`, by which the one with the nearest mean gap is the likeliest.

    The mean of a few images seems further from every frame than it is, which is made up for.
    """
    found = []
    for camera in range(cameras.max() + 1):
        own = gaps[rows & (cameras == camera)]
        centre = own.sum(axis=0) / max(1, len(own))
        error = own.var(axis=0, ddof=1) / len(own) if len(own) > 1 else 0
        found.append([*signs * centre, -0.5 * np.dot(signs, centre**2 - error)])
    return np.array(found)


def taught_shifts(
    directions: np.ndarray, cameras: np.ndarray, samples: np.ndarray, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`DriftReference.taught_shifts` and `taught_left_over`, from gaps of unit length.

    The mean of n independent directions has a squared error of 1/n. That turns it off the camera's
    true shift, of which a part is then left over.
    """
    shifts, left_over = np.zeros((cameras.max(), len(signs)), np.float32), 0.0
    for camera, shift in enumerate(shifts, 1):
        shift[:] = directions[cameras == camera].mean(axis=0)
        error, square = 1 / len(np.unique(samples[cameras == camera])), np.dot(signs, shift**2)
        left_over = max(left_over, error * (1 - error / max(error, square)))
    return shifts, np.array(left_over)


def newness(likeness: np.ndarray, logits: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Of the old images that were as hard, the share that look less like each image's camera.

    People teach the frames that the model found hardest. If that alone made a camera, the alarm
    would excuse every change that makes frames hard. `likeness` is (images, cameras), held out.
    """
    old, found = np.flatnonzero(cameras == 0), np.ones(len(cameras))
    ease = np.ptp(np.partition(logits, -2, axis=1)[:, -2:], axis=1)
    for camera in np.unique(cameras[cameras > 0]).tolist():
        own, margins = cameras == camera, likeness[:, camera] - likeness[:, 0]
        as_hard = old[np.argsort(np.abs(ease[old] - ease[own, None]))[:, :_AS_HARD]]
        found[own] = np.mean(margins[own, None] > margins[as_hard], axis=1)
    return found


def only_hard(new: np.ndarray, cameras: np.ndarray) -> list[int]:
    """The cameras whose images look just like the old ones, by their `newness`."""
    return [each for each in np.unique(cameras) if new[cameras == each].mean() < _LEAST_APART]


def from_before(new: np.ndarray, cameras: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which images, by their `newness`, are of the old camera though their lesson has a new one.

    They would water that camera down. It must have enough classes without them.
    """
    found, chance = np.zeros(len(new), bool), 1 / (_AS_HARD + 1)
    for camera in np.unique(cameras[cameras > 0]):
        own = cameras == camera
        clear, rest = own & (new == 1), own & (new < 1)
        expected, lacking = chance * own.sum(), np.setdiff1d(labels[own], labels[clear])
        if (
            expected + _CLEARLY_MORE * np.sqrt(expected) < clear.sum() < 2 * rest.sum()
            and new[rest].mean() < _LOOKS_OLD
            and len(lacking) <= MOST_LACKING * len(np.unique(labels[own]))
        ):
            found |= rest
    return found
