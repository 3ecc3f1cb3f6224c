"""`policy.checks` and `imaging.quality` as nodes, for one frame."""

import numpy as np

from edgetta.imaging.quality import CLIPPED_FROM, sampling
from edgetta.imaging.views import Preprocessing
from edgetta.package.scope import Value, integers
from edgetta.policy.checks import LIKELIEST, LOOK_FLOOR, LOOK_WEIGHT, Checks


def passes_checks(
    checks: Checks, images: Value, logits: Value, features: Value, settings: Preprocessing
) -> Value:
    """Whether a batch's first view shows a usable frame of a known thing."""
    images, logits, features = (value.take(integers(0)) for value in (images, logits, features))
    writer, quality = images.writer, _quality(images, settings)
    count = min(LIKELIEST, int(checks.known.sum()))
    ranks = logits + np.where(checks.known, 0, -1e30)
    likeliest = writer.several(2, "TopK", ranks, integers(count))[1].reshape(count)
    unit = features / (features * features).sum().op("Sqrt").op("Max", 1e-12)
    gaps = unit - writer.op("Gather", checks.means, likeliest)
    along = gaps.op("MatMul", checks.basis.T)
    squares = ((gaps * gaps).sum() - (along * along).sum()).reshape(1, count)
    nearest = likeliest.take(squares.op("Neg").argmax().reshape(1))
    odd = (
        (quality + LOOK_FLOOR).op("Log") - writer.op("Gather", checks.looks, nearest)
    ) / checks.look_spread
    signs = [
        squares.min().op("Max", 1e-12).op("Log"),
        logits.mean() - logits.max(),
        (odd * odd).sum().op("Sqrt"),
    ]
    scaled = (writer.join(signs, 1) - writer.op("Gather", checks.usual, nearest)) / checks.spread
    score = scaled.take(integers(0, 1), 1).max() + scaled.take(integers(2), 1) * LOOK_WEIGHT
    low, high, limit = (
        np.minimum(bound, 1e30, dtype=float) for bound in (*checks.quality_range, checks.limit)
    )
    bad = (quality < low).op("Or", quality > high).as_float().max() > 0
    return bad.op("Or", score > limit).op("Not")


def _quality(image: Value, settings: Preprocessing) -> Value:
    (height, width), (step, reach) = settings.size, sampling(*settings.size)
    whole = (image * (255 / 3 * np.array(settings.std))[:, None, None]).sum(1) + 255 * np.mean(
        settings.mean
    )
    rows, columns = np.arange(0, height, step), np.arange(width)
    above, grey, below = (
        whole.take((rows + by).clip(0, height - 1), 2) for by in (-reach, 0, reach)
    )
    left, right = (grey.take((columns + by).clip(0, width - 1), 3) for by in (-reach, reach))
    spread = grey - grey.mean(2, 3)
    contrast = (spread * spread).mean(2, 3).op("Sqrt")
    sharpness = (above + below + left + right - grey * 4).op("Abs").mean(2, 3) / (contrast + 1)
    clipped = ((grey - 127.5).op("Abs") > CLIPPED_FROM).as_float().mean(2, 3)
    return image.writer.join([contrast, sharpness, clipped], 3).reshape(1, 3)
