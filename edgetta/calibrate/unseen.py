"""Scoring a fit on images that it did not see: a holdout, or each fold in turn."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from msgspec import structs

from edgetta.calibrate.acceptance import RISK
from edgetta.calibrate.fitter import Fitter
from edgetta.calibrate.max_miss import supply
from edgetta.calibrate.staged.budget import ONE_PASS, measure_budget
from edgetta.calibrate.staged.stages import tempered_mean
from edgetta.data.folds import held_out_parts
from edgetta.data.sets import LabelledSet
from edgetta.errors import EdgettaError
from edgetta.options.calibrate import STAGED, CalibrateOptions
from edgetta.policy.answers import Decisions
from edgetta.policy.checks import Checks, Inspection
from edgetta.policy.presets import FIRST
from edgetta.policy.schema import Policy
from edgetta.replay.bank import Bank
from edgetta.replay.metrics import score

# The share of the images that a target is certified on. A policy needs few; checks need more.
_CERTIFYING, _CERTIFYING_WITH_CHECKS = 0.7, 0.5
_AMPLE = 2  # times the least that can certify a miss rate
_MOST_LOSS = 0.01  # of accuracy, beyond what chance explains
MOST_FALSE_ALARMS = 0.9  # of ordinary images; a policy that flags more sorts nothing

FittedChecks = tuple[Checks, Inspection] | tuple[None, None]
"""As from `fit_checks`, or nothing for a policy without checks."""


class Holdout:
    """The policy is fitted on some of the images, and scored on the others."""

    def __init__(self, images: LabelledSet, share: float) -> None:
        (self.scored_rows,) = held_out_parts(images, share)
        self.fitted_rows = np.setdiff1d(np.arange(len(images)), self.scored_rows)
        self.title = "a holdout, which no fit of the stages saw"
        self._by_budget: dict[float, Policy] = {}

    def fit(self, fitter: Fitter) -> Policy:
        self._by_budget = fitter.with_neighbours(self.fitted_rows)
        return self._by_budget[fitter.budget.limit]

    def decisions(
        self, bank: Bank, fitter: Fitter, policy: Policy, checked: FittedChecks
    ) -> dict[float, Decisions]:
        """On the scored rows, for the budget of the finished `policy` and for its neighbours."""
        rows = self.scored_rows
        found = {limit: bank.replay(each, rows) for limit, each in self._by_budget.items()}
        return found | {fitter.budget.limit: bank.replay(policy, rows, checked[0])}


class CrossValidation:
    """The policy is fitted on all the images. Each fold is scored by a fit on the other folds."""

    def __init__(self, images: LabelledSet) -> None:
        self._folds = held_out_parts(images)
        self.fitted_rows, self.scored_rows = np.arange(len(images)), np.concatenate(self._folds)
        self.title = f"{len(self._folds)}-fold cross-validation, so no fit scores its own"

    def fit(self, fitter: Fitter) -> Policy:
        return fitter(self.fitted_rows)

    def decisions(
        self, bank: Bank, fitter: Fitter, policy: Policy, checked: FittedChecks
    ) -> dict[float, Decisions]:
        """As `Holdout.decisions`. The checks have been cross-validated already."""
        found, (_, inspection) = out_of_fold(bank, fitter, self._folds), checked
        if inspection:
            limit = fitter.budget.limit
            found[limit] = replace(found[limit], reason=inspection.reason[self.scored_rows])
        return found


class Unsplit:
    """One pass needs no images to choose its stages, so all of them can certify a miss rate."""

    def __init__(self, images: LabelledSet) -> None:
        self.fitted_rows = self.scored_rows = np.arange(len(images))
        self.title = "those that set the threshold"

    def fit(self, fitter: Fitter) -> Policy:
        return fitter(self.fitted_rows)

    def decisions(
        self, bank: Bank, fitter: Fitter, policy: Policy, checked: FittedChecks
    ) -> dict[float, Decisions]:
        made, (_, inspection) = bank.replay(policy), checked
        return {
            fitter.budget.limit: replace(made, reason=inspection.reason) if inspection else made
        }


Split = Holdout | CrossValidation | Unsplit


def split_images(
    images: LabelledSet, options: CalibrateOptions, miss_rates: Mapping[int, float]
) -> Split:
    if options.holdout:
        return Holdout(images, options.holdout)
    if not (options.target_accuracy or miss_rates):
        return CrossValidation(images)
    holdout = Holdout(images, _CERTIFYING_WITH_CHECKS if options.reject_share else _CERTIFYING)
    # With few images to certify on, each one saves more false alarms than extra views would.
    wants_views = options.second or options.budget or options.budget_ms or options.policy != STAGED
    if miss_rates and supply(images, holdout.scored_rows, miss_rates, RISK) < (
        1 if wants_views else _AMPLE
    ):
        return Unsplit(images)
    return holdout


def for_one_pass(options: CalibrateOptions, bank: Bank) -> CalibrateOptions:
    """What an `Unsplit` fit is given. The user's budget must allow it."""
    one_pass = measure_budget(bank, 0, [ONE_PASS]).one_pass if options.budget_ms else 1
    if one_pass > (options.budget_ms or options.budget or 1):
        raise EdgettaError(
            "This budget is under one full-size pass. A cheaper policy needs images of its own to "
            "be fitted on, and all of these are needed to certify --max-miss.",
            "Nothing was saved. Raise the budget or --max-miss, or add images.",
        )
    return replace(options, policy="best-view", second=None, budget=None, budget_ms=None)


def out_of_fold(bank: Bank, fitter: Fitter, parts: list[np.ndarray]) -> dict[float, Decisions]:
    """By budget: each part's decisions, from the whole fit run again on the other parts."""
    rows = np.sort(np.concatenate(parts))
    folds = [(fitter.with_neighbours(np.setdiff1d(rows, part)), part) for part in parts]
    return {
        limit: Decisions.join([bank.replay(policies[limit], part) for policies, part in folds])
        for limit in folds[0][0]
    }


def check_recall(bank: Bank, fitter: Fitter, split: Split, unseen: Decisions) -> None:
    """Refuse a small first view if it misses more of a costly class than one full pass does."""
    problem, truth = fitter.problem, bank.data.labels[split.scored_rows]
    full = tempered_mean(problem, split.fitted_rows, (FIRST,), False)
    one_pass = bank.replay(structs.replace(full, costs=problem.costs), split.scored_rows)
    before, after = (
        np.bincount(truth[made.index == truth], minlength=problem.classes)
        for made in (one_pass, unseen)
    )
    harmed = (np.array(problem.costs) > min(problem.costs)) & (after < before)
    if harmed.any():
        label = int(harmed.argmax())
        raise EdgettaError(
            f"This budget needs a cheaper first pass, which finds {after[label]} held-out "
            f"images of {bank.engine.bundle.manifest.labels[label]!r} where one full-size pass "
            f"finds {before[label]}.",
            "Nothing was saved. Raise the budget to one pass or more.",
        )


def check_gain(bank: Bank, split: Split, unseen: Decisions, one_pass: Decisions) -> None:
    """Refuse views that are surely worse than the one plain pass that the budget allows."""
    rows = split.scored_rows
    found = score(unseen, bank.data.labels[rows], one_pass.index[rows], bank.data.samples[rows])
    if found.gain_interval[1] < -_MOST_LOSS:
        raise EdgettaError(
            f"The views that were fitted lose {-100 * found.gain:.1f} points against one plain "
            "pass on held-out images. There were too few images to choose them on.",
            "Nothing was saved. Add images, or give --policy temperature for one plain pass.",
        )


def check_false_alarms(bank: Bank, policy: Policy, rows: np.ndarray, made: Decisions) -> None:
    """Refuse costs under which nearly every ordinary image gets a costly label."""
    costly = np.isin(np.arange(bank.classes), policy.watched)
    flagged = costly[made.index][~costly[bank.data.labels[rows]]]
    if len(flagged) and flagged.mean() > MOST_FALSE_ALARMS:
        label = bank.data.classes[np.bincount(made.index).argmax()]
        fix = "Raise --max-miss" if policy.max_miss else "Lower --cost"
        raise EdgettaError(
            f"To miss so few, the policy would flag {flagged.sum()} of {len(flagged)} ordinary "
            f"images, mostly as {label!r}. The model is hardly ever sure enough that an image is "
            "ordinary to outweigh the cost of a miss.",
            f"Nothing was saved. {fix}, or train a better model.",
        )
