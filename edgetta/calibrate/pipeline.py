"""Calibration from end to end: fit, score on held-out images, save."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from edgetta.bundle.read import StoredBundle
from edgetta.bundle.write import check_bundle_folder
from edgetta.calibrate.acceptance import RISK, with_target
from edgetta.calibrate.fitter import Fitter
from edgetta.calibrate.papers.ensemble import open_partner
from edgetta.calibrate.papers.sa_tts import SECOND
from edgetta.calibrate.presets import STAGED
from edgetta.calibrate.request import Request
from edgetta.calibrate.result import Calibration
from edgetta.calibrate.saving import save_policy
from edgetta.calibrate.staged.stages import tempered_mean
from edgetta.calibrate.streams import certify_stream, fit_stream
from edgetta.calibrate.temperature import is_at_limit
from edgetta.calibrate.unknown import check_has_features, fit_checks
from edgetta.data.folds import held_out_parts, independent_samples, one_of_each
from edgetta.data.sets import LabelledSet, open_set
from edgetta.errors import EdgettaError
from edgetta.policy.decide import Decisions
from edgetta.policy.presets import FIRST, plain_mean
from edgetta.policy.schema import Policy
from edgetta.policy.words import describe_policy
from edgetta.replay.bank import Bank
from edgetta.replay.chance import check_above_chance
from edgetta.replay.leakage import warn_of_overlap
from edgetta.replay.metrics import Scores, class_scores, score
from edgetta.replay.tracks import TrackReplay
from edgetta.runtime.models import LoadedModels
from edgetta.text import get_logger, some

log = get_logger(__name__)

_FEW_IMAGES = 100
# The share of the images that a target is certified on. A policy needs few; checks need more.
_CERTIFYING, _CERTIFYING_WITH_CHECKS = 0.7, 0.5


def calibrate(engine: LoadedModels, data: Any, request: Request) -> Calibration:
    bundle = engine.bundle
    check_bundle_folder(bundle.path)
    request.class_costs(bundle.manifest)
    if request.reject_share:
        check_has_features(bundle)
    partner = open_partner(bundle, request.second) if request.second else None
    if partner:
        engine.borrow(SECOND, partner)
    images = open_set(data).aligned(bundle.manifest.labels, bundle.manifest.aliases)
    samples = independent_samples(images)
    _warn_of_weak_data(bundle, images, samples)
    holdout = request.holdout
    if request.target_accuracy and not holdout:
        holdout = _CERTIFYING_WITH_CHECKS if request.reject_share else _CERTIFYING
    parts = held_out_parts(images, holdout)
    held = np.concatenate(parts)
    truth = images.labels[held]
    with closing(Bank(engine, images, request.fit)) as bank:
        everywhere = bank.replay(plain_mean([FIRST]))
        check_above_chance(everywhere.index, images.labels, bank.classes, samples)
        tracks = TrackReplay(bank) if request.stream else None
        fit = Fitter(request, bank)
        fitted_rows = np.setdiff1d(bank.rows, held) if holdout else bank.rows
        policies = (
            fit.with_neighbours(fitted_rows) if holdout else {fit.budget.limit: fit(fitted_rows)}
        )
        policy, checks, inspection = policies[fit.budget.limit], None, None
        if request.reject_share:
            checks, inspection = fit_checks(
                bank, policy, fitted_rows, samples, request.reject_share
            )
        if tracks:
            policy = fit_stream(tracks, policy, fitted_rows)
        if request.target_accuracy:
            plain = policy
            planning, testing = (one_of_each(samples, rows) for rows in (fitted_rows, held))
            policy = with_target(
                plain,
                request.target_accuracy,
                lambda rows, admit: bank.replay(plain, rows, checks, admit),
                images.labels,
                planning,
                testing,
            )
            if tracks:
                policy = certify_stream(tracks, policy, checks, (planning, testing))
        if holdout:
            by_budget = {limit: bank.replay(each, held) for limit, each in policies.items()}
            by_budget[fit.budget.limit] = bank.replay(policy, held, checks)
        else:
            by_budget = out_of_fold(bank, fit, parts)
        unseen = by_budget[fit.budget.limit]
        if policy.costs and policy.stages[0].size:
            _check_recall(bank, fit, fitted_rows, held, unseen)
        if inspection and not holdout:
            unseen = replace(unseen, reason=inspection.reason[held])
        seen = bank.replay(policy, fitted_rows)
        used = bank.rows if request.target_accuracy else fitted_rows
        save_policy(bank, used, policy, checks, seen, request.name, partner)
    single, judged = everywhere.take(held), bool(checks or request.target_accuracy)
    before = score(single, truth, single.index, samples[held], costs=policy.costs)
    after = score(unseen, truth, single.index, samples[held], judged, policy.costs)
    where = "a holdout" if holdout else f"{len(parts)}-fold cross-validation"
    notes = [
        f"Figures are from {where} of {len(held)} images: none is scored by a fit that saw it.",
        describe_policy(policy, seen.shares(policy), checks is not None, bundle.manifest.labels),
        *_advice(policy, fit, request, after),
    ]
    if any(is_at_limit(stage.temperature) for stage in policy.stages):
        log.warning(
            "A temperature is at the end of its range, so the confidence cannot be trusted. The "
            "model's logits are far too large or too small: check how its outputs are scaled."
        )
    budgets = {
        limit: score(made, truth, single.index, samples[held], costs=policy.costs)
        for limit, made in sorted(by_budget.items())
        if len(by_budget) > 1
    }
    classes = class_scores(unseen.index, truth, bundle.manifest.labels)
    return Calibration(
        bundle.path,
        request.name,
        policy,
        before,
        after,
        notes,
        classes,
        budgets,
        "ms" if request.budget_ms else "passes",
    )


def out_of_fold(bank: Bank, fit: Fitter, parts: list[np.ndarray]) -> dict[float, Decisions]:
    """By budget: each part's decisions, from the whole fit run again on the other parts."""
    rows = np.sort(np.concatenate(parts))
    folds = [(fit.with_neighbours(np.setdiff1d(rows, part)), part) for part in parts]
    return {
        limit: Decisions.join([bank.replay(policies[limit], part) for policies, part in folds])
        for limit in folds[0][0]
    }


def _check_recall(
    bank: Bank, fit: Fitter, rows: np.ndarray, held: np.ndarray, unseen: Decisions
) -> None:
    """Refuse a small first view if it misses more of a costly class than one full pass does."""
    costs, truth = np.array(fit.problem.costs), bank.data.labels[held]
    full = structs.replace(
        tempered_mean(fit.problem, rows, (FIRST,), False), costs=fit.problem.costs
    )
    before, after = (
        np.bincount(truth[made.index == truth], minlength=len(costs))
        for made in (bank.replay(full, held), unseen)
    )
    for label in np.flatnonzero((costs > costs.min()) & (after < before)):
        raise EdgettaError(
            f"This budget needs small views, and they find {after[label]} held-out images of "
            f"{bank.engine.bundle.manifest.labels[label]!r} where one full-size pass "
            f"finds {before[label]}.",
            "Nothing was saved. Raise the budget to one pass or more.",
        )


def _warn_of_weak_data(bundle: StoredBundle, images: LabelledSet, samples: np.ndarray) -> None:
    warn_of_overlap(bundle, bundle.manifest.training_images, images, "to train the model")
    if (count := samples.max() + 1) < _FEW_IMAGES:
        what = "images" if count == len(images) else "groups of images"
        log.warning("%d %s are few: a few hundred give a far better policy.", count, what)
    counts = np.bincount(images.labels, minlength=len(images.classes))
    if absent := [images.classes[index] for index in np.flatnonzero(counts == 0)]:
        log.warning(
            "There are no images of %s, so nothing here holds for those classes, and "
            "--reject-unknown would take them for unknown objects.",
            some(absent),
        )


def _advice(policy: Policy, fit: Fitter, request: Request, after: Scores) -> Iterator[str]:
    if request.target_accuracy:
        yield (
            f"That is certified by Learn then Test with {1 - RISK:.1%} confidence, for images like "
            "these. It is an accuracy over all classes together, not for each."
        )
    if request.stream:
        yield "The table is for frames taken singly. `edgetta bench --stream` scores the stream."
    if request.preset != STAGED:
        return
    has_room = fit.budget.limit > fit.budget.cost(None, 1)
    if policy.most_views == 1 and has_room:
        rest = ", so only confidence is adjusted" * (policy.stages[0].views == (FIRST,))
        yield f"More views did not help on these images{rest}."
    if after.gain_interval[1] < 0 and not policy.costs:
        yield "This is less accurate than one full-size pass. A larger budget would lose less."
    elif (
        after.passes > 1.05
        and after.gain_interval[0] <= 0
        and not (policy.keep_label or policy.costs)
    ):
        yield "The gain is within the noise of so few images. `edgetta bench` on more would tell."
    # A GPU that runs a batch in about the time of one view gains nothing from small views.
    if (advice := fit.build_advice()) and not fit.budget.has_cheap_batches:
        yield advice
