"""Checking a packaged file's answers against the runtime's, on generated frames."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from edgetta.backends.cpu import cpu_session
from edgetta.bundle.manifest import Precision
from edgetta.errors import EdgettaError
from edgetta.export.graphs.editing import basic_session
from edgetta.export.probes import probe_images
from edgetta.imaging.boxes import Regions
from edgetta.imaging.frames import describe_array
from edgetta.imaging.views import Size
from edgetta.package.graph import FRAME
from edgetta.policy.checks import Checks
from edgetta.policy.decide import decide
from edgetta.policy.schema import Policy
from edgetta.policy.verdict import threshold
from edgetta.runtime.driver import drive
from edgetta.runtime.models import LoadedModels
from edgetta.runtime.runner import Runner, views_by_model

_TOLERANCE = {"fp32": 0.02, "fp16": 0.1, "int8": 0.2}  # of a typical frame's probabilities
_CONTRASTS = (1.0,) * 8 + (0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0.08, 0.05)  # faint ones are unsure
_LARGEST_DRAWN = 512  # pixels a side; larger frames are enlarged from that
_TIE = 0.999
_NUDGES = 32
_NUDGE_GAIN, _NUDGE_LEVELS = 0.03, 3


@dataclass(frozen=True)
class _Found:
    probs: np.ndarray  # NaN where the file does not show them
    index: int | None
    accepted: bool


def check_agreement(
    content: bytes,
    models: LoadedModels,
    policy: Policy,
    checks: Checks | None,
    never_accepted: Sequence[int],
    size: Size,
    precision: Precision,
) -> None:
    """Every `accepted` and `index` must be the runtime's, and so must most probabilities.

    Rounding may put a frame on the other side of a gate or a limit. So an answer that differs is
    let pass only if it follows from the file's own probabilities, and the runtime gives it too for
    the same frame in very slightly other colours.
    """
    session = basic_session(content) if precision == "fp16" else cpu_session(content)
    runtime, gaps = partial(_ask_runtime, models, policy, checks, never_accepted), []
    for frame, is_picture in _frames(size):
        found, wanted = _ask_file(session, frame), runtime(frame)
        if is_picture:
            gaps.append(np.nanmax(np.abs(found.probs - wanted.probs), initial=0))
        else:  # every class may tie
            found = replace(found, index=None)
        difference = _difference(found, wanted)
        if difference and not (_follows(found, policy) and _is_borderline(found, frame, runtime)):
            raise _disagreement(difference)
    if not (gap := float(np.median(gaps))) <= _TOLERANCE[precision]:
        raise _disagreement(f"its probabilities are off by {gap:.2g}")


def _frames(size: Size) -> Iterator[tuple[np.ndarray, bool]]:
    """Pictures, then blank and saturated frames, each with whether it is a picture."""
    drawn = probe_images(len(_CONTRASTS), *(min(side, _LARGEST_DRAWN) for side in size))
    pictures = [128 + (x - 128.0) * share for x, share in zip(drawn, _CONTRASTS, strict=True)]
    blank = [np.full_like(drawn[0], level) for level in (0, 128, 255)]
    saturated = 255 * (drawn[1, ..., :1] > np.median(drawn[1, ..., 0])).repeat(3, 2)
    for at, pixels in enumerate([*pictures, *blank, saturated]):
        image = Image.fromarray(pixels.astype(np.uint8))
        yield np.asarray(image.resize(size[::-1], Image.Resampling.NEAREST)), at < len(pictures)


def _ask_file(session: Any, frame: np.ndarray) -> _Found:
    if len(session.get_outputs()) > 1:
        probs, index, accepted = session.run(["probs", "index", "accepted"], {FRAME: frame[None]})
        return _Found(probs[0], int(index[0]), bool(accepted[0]))
    planes = frame.transpose(2, 0, 1)[None].astype(np.float32, order="C")
    probs = session.run(None, {FRAME: planes})[0][0]  # and now as nvinfer reads it
    accepted = bool((probs > 0).any())
    index = int(probs.argmax()) if accepted else None
    return _Found(np.where(probs > 0, probs, np.nan), index, accepted)


def _ask_runtime(
    models: LoadedModels,
    policy: Policy,
    checks: Checks | None,
    never_accepted: Sequence[int],
    frame: np.ndarray,
) -> _Found:
    regions = Regions([describe_array(frame)], None, policy.fit)
    with Runner(models, regions, views_by_model(policy.looks)) as runner:
        made = drive(decide(policy, np.arange(1), checks), runner.run)
    index = int(made.index[0])
    return _Found(made.probs[0], index, bool(made.accepted[0]) and index not in never_accepted)


def _difference(found: _Found, wanted: _Found) -> str | None:
    if found.accepted != wanted.accepted:
        return f"`accepted` is {found.accepted} and not {wanted.accepted}"
    if found.index not in (None, wanted.index):
        return f"`index` is {found.index} and not {wanted.index}"
    return None


def _follows(found: _Found, policy: Policy) -> bool:
    if found.index is None:
        return True
    worth = found.probs * np.array(policy.costs or 1)
    is_sure = found.probs[found.index] >= np.float32(threshold(policy, cut_short=False))
    return worth[found.index] >= _TIE * np.nanmax(worth) and (is_sure or not found.accepted)


def _is_borderline(
    found: _Found, frame: np.ndarray, runtime: Callable[[np.ndarray], _Found]
) -> bool:
    """Each nudge maps levels to levels, so a blank frame stays blank."""
    random = np.random.RandomState(0)
    for _ in range(_NUDGES):
        gains, shifts = random.uniform(-1, 1, (2, 3, 1))
        levels = np.arange(256) * (1 + _NUDGE_GAIN * gains) + _NUDGE_LEVELS * shifts
        nudged = Image.fromarray(frame).point(levels.round().clip(0, 255).astype(int).ravel())
        if not _difference(found, runtime(np.asarray(nudged))):
            return True
    return False


def _disagreement(how: str) -> EdgettaError:
    return EdgettaError(
        f"The packaged graph's answers differ from the runtime's: on generated frames, {how}. "
        "Nothing was written.",
        "If the policy was fitted in fp16 or int8, calibrate with --precision fp32 and package "
        "that. Otherwise this is a fault in edgetta: please report it.",
    )
