"""Calibration from end to end: fit, score on unseen images, save."""

import dataclasses
from contextlib import closing

import numpy as np
from msgspec.structs import replace

from edgetta.bundle.read import require_features
from edgetta.bundle.second import open_second
from edgetta.bundle.write import check_bundle_folder
from edgetta.calibrate.acceptance import RISK, with_target
from edgetta.calibrate.advice import advise, check_scale, describe_crop, warn_of_weak_data
from edgetta.calibrate.fitter import Fitter
from edgetta.calibrate.images import group_near_copies, unseen_images
from edgetta.calibrate.max_miss import check_supply, with_max_miss
from edgetta.calibrate.presets import STAGED, preset_for
from edgetta.calibrate.result import Calibration
from edgetta.calibrate.saving import save_policy
from edgetta.calibrate.shares import kept_in_use
from edgetta.calibrate.staged.budget import ONE_PASS
from edgetta.calibrate.streams import certify_stream, fit_stream
from edgetta.calibrate.unseen import (
    FittedChecks,
    Split,
    Unsplit,
    check_false_alarms,
    check_gain,
    check_recall,
    for_one_pass,
    split_images,
)
from edgetta.calibrate.usual.drift import can_guard_a_promise, too_few_for_an_alarm
from edgetta.calibrate.usual.unknown import fit_checks
from edgetta.calibrate.usual.usable import fit_usable
from edgetta.data.folds import one_of_each
from edgetta.options.calibrate import CalibrateOptions
from edgetta.policy.answers import Decisions
from edgetta.policy.presets import FIRST, plain_mean
from edgetta.policy.schema import SECOND, Policy
from edgetta.policy.words import describe_policy
from edgetta.replay.bank import Bank
from edgetta.replay.chance import check_above_chance
from edgetta.replay.metrics import Scores, class_scores, score
from edgetta.replay.misses import count_misses
from edgetta.replay.tracks import TrackReplay
from edgetta.runtime.models import LoadedModels


def calibrate(engine: LoadedModels, options: CalibrateOptions) -> Calibration:
    bundle, manifest = engine.bundle, engine.bundle.manifest
    check_bundle_folder(bundle.path)
    preset_for(options)  # to fail before the work
    options.class_costs(manifest)
    miss_rates = options.miss_rates(manifest)
    if options.reject_share:
        require_features(bundle, manifest.main, "--reject-unknown")
    if options.second:
        engine.borrow(SECOND, *open_second(bundle, options.second))
    images = unseen_images(engine, options)
    fit = engine.fit_for(options.fit, images.boxes is not None)
    options = dataclasses.replace(options, fit=fit)
    with closing(Bank(engine, images, options.fit)) as bank:
        tracks = TrackReplay(bank) if options.stream else None
        group_near_copies(bank)
        warn_of_weak_data(images := bank.data)
        one_pass = bank.replay(plain_mean([FIRST]))
        check_above_chance(one_pass.index, images.labels, bank.classes, images.samples)
        if (options.target_accuracy or miss_rates) and not can_guard_a_promise(images, bank.rows):
            raise too_few_for_an_alarm()
        split = split_images(images, options, miss_rates)
        if isinstance(split, Unsplit):
            options = for_one_pass(options, bank)
        fitter = Fitter(options, bank, split.fitted_rows)
        policy, checked = _fit(options, bank, fitter, split, tracks)
        checks, _ = checked
        by_budget = split.decisions(bank, fitter, policy, checked)
        unseen, seen = by_budget[fitter.budget.limit], bank.replay(policy, split.fitted_rows)
        if policy.costs and policy.stages[0].pass_cost < 1 and not miss_rates:
            check_recall(bank, fitter, split, unseen)
        if policy.costs:
            check_false_alarms(bank, policy, split.fitted_rows, seen)
        affords_one_pass = fitter.budget.limit >= fitter.budget.one_pass
        if options.policy == STAGED and affords_one_pass and not (policy.costs or policy.priors):
            check_gain(bank, split, unseen, one_pass)
        check_scale(policy)
        save_policy(bank, split.fitted_rows, policy, checks, seen, options)
    all_truth, kept = images.labels[split.scored_rows], _in_use(bank, fitter)[split.scored_rows]
    rows = split.scored_rows[kept]
    truth, baseline = images.labels[rows], one_pass.take(rows)

    def scored(made: Decisions, judged: bool = False) -> Scores:
        costs = () if miss_rates else policy.costs
        return score(made, truth, baseline.index, images.samples[rows], judged, costs)

    after = scored(unseen.take(kept), judged=bool(checks or options.target_accuracy))
    notes = [
        f"Figures are from {len(all_truth)} images: {split.title}."
        + f" For accuracy, {len(rows)} were drawn in the real shares." * bool(options.class_share),
        describe_policy(policy, seen.shares(policy), checks is not None, images.classes),
        *describe_crop(policy, bank),
        *advise(policy, fitter, options, after, isinstance(split, Unsplit)),
    ]
    budgets = sorted(by_budget) if len(by_budget) > 1 and not miss_rates else []
    return Calibration(
        bundle=bundle.path,
        name=options.name,
        policy=policy,
        before=scored(baseline),
        after=after,
        notes=notes,
        classes=class_scores(unseen.index, all_truth, images.classes),
        budgets={limit: scored(by_budget[limit].take(kept)) for limit in budgets},
        budget_unit="ms" if options.budget_ms else "passes",
        misses=count_misses(unseen.index, all_truth, policy.watched, images.classes),
    )


def _fit(
    options: CalibrateOptions, bank: Bank, fitter: Fitter, split: Split, tracks: TrackReplay | None
) -> tuple[Policy, FittedChecks]:
    """The stages, and then each thing that is fitted on top of them."""
    miss_rates, risk = options.miss_rates(bank.engine.bundle.manifest), RISK
    if isinstance(split, Unsplit):  # the same images choose the view, so each choice is a try
        risk /= sum(look.network == ONE_PASS for look in fitter.problem.candidates.first)
    if miss_rates:
        check_supply(bank.data, split.scored_rows, miss_rates, risk)
    policy = split.fit(fitter)
    policy = replace(policy, usable=fit_usable(bank, policy, split.fitted_rows))
    if miss_rates:
        policy = with_max_miss(policy, miss_rates, bank, [split.scored_rows], risk)
    checked: FittedChecks = None, None
    if options.reject_share:
        checked = fit_checks(bank, policy, split.fitted_rows, options.reject_share)
    if tracks:
        policy = fit_stream(tracks, policy, split.fitted_rows)
    if not options.target_accuracy:
        return policy, checked
    in_use, checks = _in_use(bank, fitter), checked[0]
    parts = [
        one_of_each(bank.data.samples, rows[in_use[rows]])
        for rows in (split.fitted_rows, split.scored_rows)
    ]
    certified = with_target(policy, options.target_accuracy, bank, checks, parts)
    return certify_stream(tracks, certified, checks, parts) if tracks else certified, checked


def _in_use(bank: Bank, fitter: Fitter) -> np.ndarray:
    ratios = np.ones(bank.classes) if fitter.share_ratios is None else fitter.share_ratios
    return kept_in_use(bank.data.labels, ratios)
