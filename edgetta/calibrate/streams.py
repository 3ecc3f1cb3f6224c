"""Fitting how a stream forgets and reuses, and its temperature, on labelled tracks."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from msgspec.structs import replace

from edgetta.calibrate.acceptance import RISK, answers_of, certify
from edgetta.calibrate.temperature import fit_temperature
from edgetta.policy.checks import Checks
from edgetta.policy.schema import Policy, Streaming
from edgetta.replay.tracks import TrackReplay, steadiness
from edgetta.text import get_logger

log = get_logger(__name__)

_CHOICES = {
    "reuse_below": (0.4, 0.9),
    "memory": (0.6, 0.85),
    "sure_below": (0.01, 0.3),
    "cut_above": (1.0,),
}
_PRICE_OF_A_PASS = 0.02  # in errors: a tenth of a pass is worth 0.2 points of accuracy
_LEAST_GAIN = 0.0005  # in errors a frame, for leaving a default


def fit_stream(replay: TrackReplay, policy: Policy, rows: np.ndarray) -> Policy:
    """Each setting in turn, on the tracks among `rows` laid end to end, so that cuts count."""
    tracks, labels = replay.tracks_among(rows), replay.bank.data.labels
    truth = labels[np.concatenate(tracks)]
    stills = replay.bank.replay(policy, np.concatenate(tracks))
    weights = np.array(policy.costs)[truth] if policy.costs else 1.0

    @cache
    def loss(settings: Streaming) -> float:
        made = replay.run(replace(policy, stream=settings), tracks, stills, with_ids=False)
        flips = steadiness(made.index, labels, tracks).flips / len(truth)
        errors = np.mean(weights * (made.index != truth))
        return float(errors + flips + _PRICE_OF_A_PASS * made.passes.mean())

    best = Streaming()
    for name, values in [*_CHOICES.items()] * 2:  # a later setting may make an earlier one pay
        for trial in [replace(best, **{name: value}) for value in values]:
            if loss(trial) < loss(best) - _LEAST_GAIN:
                best = trial
    probs = replay.run(replace(policy, stream=best), tracks, stills).probs
    factor = fit_temperature(np.log(np.maximum(probs, np.finfo(np.float32).tiny)), truth)
    return replace(policy, stream=replace(best, temperature=factor))


def certify_stream(
    replay: TrackReplay, policy: Policy, checks: Checks | None, parts: Sequence[np.ndarray]
) -> Policy:
    """The policy with a threshold for streams. `parts` are `with_target`'s two sets of rows.

    It must hold with an id for each track, and with none: then one object takes another's place,
    and the stream has to notice that itself.
    """
    assert policy.stream and policy.target_accuracy
    unjudged, answers = replace(policy, accept_above=None), []
    for rows in parts:
        tracks = replay.tracks_among(rows)
        # In a set that is sorted by class, the last object's label would be right for the next.
        tracks = [tracks[at] for at in np.random.RandomState(0).permutation(len(tracks))]
        frames = np.concatenate(tracks)
        stills, drawn = replay.bank.replay(unjudged, frames, checks), np.isin(frames, rows)
        truth = replay.bank.data.labels[frames[drawn]]
        runs = (replay.run(unjudged, tracks, stills, with_ids) for with_ids in (True, False))
        answers.append([answers_of(made.take(drawn), truth) for made in runs])
    planning, testing = answers
    above = certify(planning, testing, policy.target_accuracy, RISK)
    if above is None:
        log.warning(
            "These tracks certify the target for single frames only, so a stream will answer each "
            "frame as `predict` does."
        )
    return replace(policy, stream=replace(policy.stream, accept_above=above))
