"""Telling the cameras that `teach` has added from the one that was calibrated on, which is 0."""

import numpy as np

_AS_HARD = 10  # old images that each image of a lesson is compared with
_LEAST_APART = 0.65  # the share of those comparisons that must show its camera; chance gives a half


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


def only_hard(likeness: np.ndarray, leads: np.ndarray, cameras: np.ndarray) -> list[int]:
    """The cameras whose images look just like the old ones that have as small a lead.

    People teach the frames that the model found hardest. If that alone made a camera, the alarm
    would excuse every change that makes frames hard. `likeness` is (images, cameras), held out.
    """
    old, found = np.flatnonzero(cameras == 0), []
    for camera in np.unique(cameras[cameras > 0]).tolist():
        own, margins = cameras == camera, likeness[:, camera] - likeness[:, 0]
        as_hard = old[np.argsort(np.abs(leads[old] - leads[own, None]))[:, :_AS_HARD]]
        if np.mean(margins[own, None] > margins[as_hard]) < _LEAST_APART:
            found.append(camera)
    return found
