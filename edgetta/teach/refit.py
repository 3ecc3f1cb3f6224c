"""Fitting a policy again after a lesson. Its looks and its cost stay, and all else is refitted."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from edgetta.bundle.manifest import Fitted
from edgetta.calibrate.acceptance import RISK, with_target
from edgetta.calibrate.max_miss import with_max_miss
from edgetta.calibrate.problem import Problem
from edgetta.calibrate.staged.candidates import Candidates
from edgetta.calibrate.staged.stages import retuned
from edgetta.calibrate.usual.classes import class_means
from edgetta.calibrate.usual.drift import can_guard_a_promise, fit_drift
from edgetta.calibrate.usual.unknown import fit_checks
from edgetta.calibrate.usual.usable import fit_usable
from edgetta.data.folds import one_of_each
from edgetta.errors import EdgettaError
from edgetta.policy.answers import Decisions
from edgetta.policy.checks import Checks
from edgetta.policy.drift.reference import DriftReference, leads
from edgetta.policy.schema import Policy
from edgetta.teach.recording import Recording

_IMAGES_TO_A_REPEAT = 4


class Refitted(NamedTuple):
    """The arguments of `fitted_fields`."""

    policy: Policy
    checks: Checks | None
    drift: DriftReference | None
    seen: Decisions


def balanced(rows: np.ndarray, labels: np.ndarray, lesson: np.ndarray) -> np.ndarray:
    """`rows`, with taught images repeated until they are about half of their classes'."""
    labels, is_old = labels[rows], lesson[rows] == 0
    old, taught = (np.bincount(labels, kind) for kind in (is_old, ~is_old))
    wanted = np.where(old > 0, old, old[old > 0].mean())
    repeats = np.maximum(1, np.round(wanted / np.maximum(1, taught))).astype(int)
    return rows.repeat(np.where(is_old, 1, repeats[labels]))


def with_few_repeats(rows: np.ndarray, lesson: np.ndarray) -> np.ndarray:
    """Fewer for a small lesson, or a mistake or two in it would set every confidence."""
    each, repeats = np.unique(rows, return_counts=True)
    most = max(1, int(np.count_nonzero(lesson[each])) // _IMAGES_TO_A_REPEAT)
    return each.repeat(np.minimum(repeats, most))


def with_new_gates(fitted: Fitted, recording: Recording, rows: np.ndarray) -> Policy:
    """Its gates and temperatures, fitted to these rows, and no promise."""
    policy, data, classes = fitted.policy, recording.data, recording.classes

    def extended(values: tuple[float, ...], value: float) -> tuple[float, ...]:
        return values and (*values, *[value] * (classes - len(values)))

    ordinary = next(at for at in range(classes) if at not in policy.watched)
    unnamed = [prior for at, prior in enumerate(policy.priors) if at not in fitted.class_shares]
    costs = {name: getattr(policy, name) for name in ("costs", "gate_costs")}
    policy = replace(
        policy,
        **{name: extended(each, each[ordinary] if each else 1) for name, each in costs.items()},
        priors=extended(policy.priors, max(unnamed, default=1.0)),
        accept_above=None,
        target_accuracy=None,
        accept_cut_short_above=None,
        max_miss={},
        stream=policy.stream and replace(policy.stream, accept_above=None),
    )
    first_looks = {look.model: look for look in reversed(policy.looks)}
    looks = Candidates(tuple(first_looks.values()), ())
    problem = Problem(recording.logits, data.labels, classes, {}, looks, policy.stress_costs)
    return retuned(problem.with_model_temperatures(rows), rows, policy, fitted.stage_shares)


def finished(
    fitted: Fitted,
    policy: Policy,
    recording: Recording,
    rows: np.ndarray,
    cameras: np.ndarray,
    lesson: np.ndarray,
    tests: Sequence[Sequence[np.ndarray]],
) -> Refitted:
    """With its checks, its drift reference and its thresholds.

    `cameras` is `Material.cameras`: the checks and the alarm are to let those images through.
    `tests` holds each setting's rows to plan on and rows that no fit has seen; none, if there are
    too few. What they do not certify gets the best estimate, and is not claimed.
    """
    usual = rows[cameras[rows] >= 0]
    policy = replace(policy, usable=fit_usable(recording, policy, usual))
    each_once = np.unique(usual)
    drift = fit_drift(recording, policy, each_once, cameras[each_once])
    if not (drift and can_guard_a_promise(recording.data, usual[cameras[usual] == 0])):
        tests = []
    if rates := fitted.wanted_max_miss:
        settings = [rows[lesson[rows] == 0], rows[lesson[rows] > 0]]
        estimate = with_max_miss(policy, rates, recording, settings, None)
        with suppress(EdgettaError):
            if tests:
                estimate = with_max_miss(policy, rates, recording, [b for _, b in tests], RISK)
        policy = estimate
    checks = None
    if fitted.reject_share:
        checks, _ = fit_checks(recording, policy, usual, fitted.reject_share)
    as_fitted = recording.replay(policy, with_few_repeats(rows, lesson))
    if target := fitted.wanted_accuracy:
        seen = recording.replay(policy, rows)
        right = seen.index == recording.data.labels[rows]
        estimate = replace(policy, accept_above=_likely_threshold(seen.confidence, right, target))
        with suppress(EdgettaError):
            if tests and not policy.priors:
                parts = ([one_of_each(recording.data.samples, x) for x in test] for test in tests)
                estimate = with_target(policy, target, recording, checks, *parts)
        policy = estimate
    return Refitted(policy, checks, drift, as_fitted)


def with_saved_leads(
    found: Refitted, held_out: Recording, saved: Recording, old_rows: np.ndarray
) -> Refitted:
    """The alarm was fitted to held-out logits, and will watch those of the fit that is saved.

    They may differ in level, above all in an added class's, which would look like drift.
    """
    if not found.drift:
        return found
    first = found.policy.looks[:1]
    unseen, final = (each.outputs(first, old_rows).logits[:, 0] for each in (held_out, saved))
    rises = leads(final) - leads(unseen)
    rise = class_means(rises[:, None], final.argmax(axis=1), saved.classes)[:, 0]
    return found._replace(drift=found.drift._replace(usual_lead=found.drift.usual_lead + rise))


def _likely_threshold(confidence: np.ndarray, right: np.ndarray, target: float) -> float:
    order = np.argsort(-confidence)
    reaching = np.flatnonzero(np.cumsum(right[order]) >= target * np.arange(1, len(order) + 1))
    return float(confidence[order[reaching[-1]]]) if len(reaching) else target
