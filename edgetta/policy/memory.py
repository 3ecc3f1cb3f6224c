"""What a stream remembers of each object, and how a new answer joins it.

A stream answers a frame with the policy, exactly as a still is answered. It then averages the
log-probabilities with those of the object's earlier frames, whose weight fades. That is a mean and
not a sum, so a hundred copies of a frame are as sure as one. A frame whose label disagrees drops
the earlier evidence, in place of joining it, if

- it is very sure, or its label costs more to miss;
- the picture has jolted or has a new spot, and the frame is fairly sure;
- the picture has changed, and by more than the object has lately been seen to; or
- no frame has agreed for `max_reuse` + 2 frames, which bounds the time to follow any change.
"""

import math
from dataclasses import replace

import numpy as np

from edgetta.imaging.change import SAMPLES, Change
from edgetta.policy.answers import (
    ACCEPTED,
    BAD_FRAME,
    CONFIDENT,
    CONTINUING,
    EXHAUSTED,
    REUSED,
    UNSURE,
    Decisions,
)
from edgetta.policy.fusion import Mix, temper
from edgetta.policy.schema import Policy, Streaming
from edgetta.policy.stress import cost_margin
from edgetta.policy.verdict import cheapest_labels, judge

USUAL_MAX_REUSE = 4
_KEPT_CLASSES = 64  # the others share what is left evenly, so that many classes take no more memory
_LEAST_PROBABILITY = math.exp(-30)  # so that one wild frame is outvoted in time
_MOST_TRIES = 10  # looks at an object that stays unsure and unchanged, before its answer is reused
_JOLT = 0.7  # of `cut_above`
_FAIRLY_SURE_BELOW = 0.5  # in stress
_TIE = 0.5  # in log-odds: a lead under this does not change an object's label


def track_type(classes: int) -> np.dtype:
    """One object's record. All zeros is an object that has not been seen."""
    kept = min(classes, _KEPT_CLASSES)
    return np.dtype(
        [
            ("likeliest", np.int32, kept),
            ("probs", np.float32, kept),
            ("other_probs", np.float32),
            *((name, np.int32) for name in ("label", "stage", "stop", "reason")),
            *((name, np.float64) for name in ("stress", "novelty")),
            ("weight", np.float64),  # of the evidence, in frames
            ("moved", np.float64),  # the sum of the changes between those frames, which fades too
            ("temperature", np.float64),  # that turned the evidence into `probs`
            ("looked", np.int64),  # the number of the frame that the model last saw, from 1
            ("agreed", np.int64),  # and of the last one whose own label was this label
            ("tries", np.int64),  # unsure answers since the picture last changed
            ("samples", np.uint8, SAMPLES),  # of the frame that the model last saw
        ],
        align=True,
    )


def why_no_memory(policy: Policy, max_reuse: int | None) -> str | None:
    """Why a stream must answer each frame as a still, if it must. None is the default reuse."""
    if policy.max_miss:
        return (
            "This policy's miss rate is certified for single frames, so its stream answers each "
            "frame as `predict` does."
        )
    if policy.costs and max_reuse is None:
        return (
            "This policy has costs, so its stream answers each frame as `predict` does: an earlier "
            "frame could hide a costly one. To reuse answers anyway, give max_reuse."
        )
    has_threshold = policy.stream is not None and policy.stream.accept_above is not None
    if policy.target_accuracy and not (has_threshold and max_reuse in (None, USUAL_MAX_REUSE)):
        return (
            "This policy's target accuracy is not certified for such a stream, so it answers each "
            "frame as `predict` does. To reuse answers, calibrate with --stream and "
            f"--target-accuracy, and use a max_reuse of {USUAL_MAX_REUSE}, the default."
        )
    return None


def recall(tracks: np.ndarray, classes: int, frame: int) -> Decisions:
    """The answers that these tracks last got, for reuse in this frame."""
    count = len(tracks)
    probs = tracks["other_probs"].repeat(classes).reshape(count, classes)
    probs[np.arange(count)[:, None], tracks["likeliest"]] = tracks["probs"]
    label, stress, stage, reason, novelty = (
        tracks[name].copy() for name in ("label", "stress", "stage", "reason", "novelty")
    )
    stop, age = np.full(count, REUSED), frame - tracks["looked"]
    return Decisions(probs, label, stress, np.zeros(count), stage, stop, reason, novelty, age)


def remember(
    policy: Policy, tracks: np.ndarray, own: Decisions, change: Change, frame: int, max_reuse: int
) -> Decisions:
    """Add each frame's `own` answer to its track, in place, and give the answers that result."""
    settings = policy.stream or Streaming()
    # A bad frame says nothing of the object. A target was not certified on answers cut short.
    stands_alone = (own.reason == BAD_FRAME) | (own.cut_short & bool(policy.target_accuracy))
    dropped = stands_alone | _overrules(policy, tracks, own, change, frame, max_reuse)
    kept = np.where(dropped, 0, tracks["weight"] * settings.memory ** (frame - tracks["looked"]))
    temperature = np.where(kept > 0, settings.temperature or 1.0, 1.0)
    probs, label = own.probs, own.index
    if kept.any():
        earlier = (
            _logs(recall(tracks, probs.shape[1], frame).probs) * tracks["temperature"][:, None]
        )
        mean = (kept[:, None] * earlier + _logs(probs)) / ((kept + 1) * temperature)[:, None]
        mix = Mix.of(_steadied(mean, tracks["label"], policy.costs))
        joined = temper(mix.scores, 1.0, mix.top)
        probs = np.where(kept[:, None] > 0, joined, probs)
        label = np.where(kept > 0, cheapest_labels(joined, policy.costs or [1.0]), label)

    inspected = np.where(own.reason == UNSURE, ACCEPTED, own.reason)
    accept_from = settings.accept_above if policy.target_accuracy else policy.accept_above
    reason = np.where(stands_alone, own.reason, judge(probs, label, accept_from or 0, inspected))
    agrees = own.index == label
    sure = agrees & (_margin(probs, policy) < settings.sure_below)
    tries = np.where(
        sure, 0, np.where(change.is_over(settings.reuse_below), 1, tracks["tries"] + 1)
    )
    stop = np.where(
        sure, CONFIDENT, np.where(agrees & (tries >= _MOST_TRIES), EXHAUSTED, CONTINUING)
    )

    _keep_probs(tracks, probs)
    tracks["label"], tracks["stage"], tracks["stop"], tracks["reason"] = (
        label,
        own.stage,
        stop,
        reason,
    )
    tracks["stress"], tracks["novelty"], tracks["temperature"] = (
        own.stress,
        own.novelty,
        temperature,
    )
    tracks["weight"], tracks["tries"] = np.where(stands_alone, 0, kept + 1), tries
    tracks["moved"] = np.where(kept > 0, settings.memory * (tracks["moved"] + change.amount), 0)
    tracks["looked"], tracks["agreed"] = frame, np.where(agrees, frame, tracks["agreed"])
    stop = np.where(own.cut_short, own.stop, stop)
    return replace(own, probs=probs, index=label, reason=reason, stop=stop)


def _overrules(
    policy: Policy, tracks: np.ndarray, own: Decisions, change: Change, frame: int, max_reuse: int
) -> np.ndarray:
    settings, disagrees = policy.stream or Streaming(), own.index != tracks["label"]
    if not (disagrees & (tracks["weight"] > 0)).any():
        return np.zeros(len(tracks), bool)
    jolted = change.amount > _JOLT * settings.cut_above
    sure = _margin(own.probs, policy) < np.where(
        jolted, _FAIRLY_SURE_BELOW, settings.overruled_below
    )
    overrules = sure | change.has_spot | (frame - tracks["agreed"] >= max_reuse + 2)
    overrules |= change.amount > np.maximum(settings.reuse_below, tracks["moved"])
    if policy.costs:
        overrules |= np.take(policy.costs, own.index) > np.take(policy.costs, tracks["label"])
    return disagrees & overrules


def _steadied(scores: np.ndarray, labels: np.ndarray, costs: tuple[float, ...]) -> np.ndarray:
    """The scores, with each near tie settled for the label that the track already has."""
    worth, rows = scores + np.log(costs or 1.0), np.arange(len(scores))
    lead = worth.max(axis=1) - worth[rows, labels]
    scores[rows, labels] += np.where((lead > 0) & (lead < _TIE), lead + 1e-3, 0)
    return scores


def _keep_probs(tracks: np.ndarray, probs: np.ndarray) -> None:
    others = probs.shape[1] - tracks["probs"].shape[1]
    likeliest = np.argpartition(probs, others, axis=1)[:, others:]
    tracks["likeliest"], tracks["probs"] = likeliest, np.take_along_axis(probs, likeliest, 1)
    if others:
        tracks["other_probs"] = np.maximum(0, 1 - tracks["probs"].sum(axis=1, dtype=float)) / others


def _logs(probs: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probs, _LEAST_PROBABILITY))


def _margin(probs: np.ndarray, policy: Policy) -> np.ndarray:
    return cost_margin(Mix.of(_logs(probs)), policy.costs, 1.0)
