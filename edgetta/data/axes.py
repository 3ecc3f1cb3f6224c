"""The directions in which a set of vectors varies most."""

import numpy as np

from edgetta.policy.checks import unit_length


def principal_axes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sum of squares along each axis, largest first, and the axes as rows.

    An SVD gives the same, and takes several times as long.
    """
    rows = rows.astype(np.float64)
    is_wide = len(rows) < rows.shape[1]
    squares, axes = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    squares, axes = squares[::-1].clip(0), np.ascontiguousarray(axes.T[::-1])
    if is_wide:
        axes = unit_length(axes @ rows) * (squares > 1e-12 * squares[0])[:, None]
    return squares, axes
