"""The default policy: survey the views, put them in order, and gate them to the budget.

Views are mixed as a weighted mean of log-probabilities, which has a better likelihood than a mean
of probabilities. Stress is the margin alone: a fitted gate ranks frames no better.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from edgetta.calibrate.problem import Problem
from edgetta.calibrate.staged.budget import Budget
from edgetta.calibrate.staged.candidates import Candidates
from edgetta.calibrate.staged.chains import make_chain
from edgetta.calibrate.staged.ladder import Climber, Ladder
from edgetta.calibrate.staged.stages import climb, tempered_mean
from edgetta.calibrate.staged.survey import Survey, label_losses, sure_excess, take_survey
from edgetta.imaging.views import View
from edgetta.policy.presets import FINE_LAYOUT, FIRST
from edgetta.policy.schema import Policy

# Where a batch costs about what one view does, fewer and larger stages are better.
_COARSE_LAYOUTS = [(1, 9), (1, 3, 6), (2, 8), (4, 6), (10,)]
_THRIFTS = (1.0, 0.0)  # chains by gain for their cost, and by gain alone
# The share of the images, hardest first, on which later views are run. On fewer, the choice is
# noisy; more cost passes and are rarely sent on under a small budget.
_SMALLEST_POOL, _USUAL_POOL = 0.4, 0.6
_VIEWS_OF_A_CLIMBER = 5  # about how many extra passes a frame gets if it gets any


def fit_staged(problem: Problem, rows: np.ndarray, budget: Budget, keep_label: bool) -> Policy:
    return fit_budgets(problem, rows, budget, keep_label)[budget.limit]


def fit_budgets(
    problem: Problem,
    rows: np.ndarray,
    budget: Budget,
    keep_label: bool,
    others: Sequence[float] = (),
) -> dict[float, Policy]:
    """A policy for the budget, and for each of the `others` that the same survey can serve."""
    views = usable_views(problem, budget, keep_label)
    if all(view.size is None for view in views.first) and budget.limit <= budget.cost(None, 1):
        return {budget.limit: best_view(problem, rows, keep_label)}
    survey = take_survey(problem, rows, views.first, views.later, _pool_share(budget))
    gate = survey.temperature if problem.costs else 1.0  # costs need true probabilities
    best: dict[float, Ladder] = {}
    for climber in _climbers(survey, views, budget, gate, keep_label):
        for limit in budget.limit, *others:
            ladder = climber.within(limit, len(rows))
            if ladder and (limit not in best or ladder.worth > best[limit].worth + 1e-7):
                best[limit] = ladder
    return {limit: climb(problem, rows, ladder, gate, keep_label) for limit, ladder in best.items()}


def fit_static(problem: Problem, rows: np.ndarray, budget: Budget, keep_label: bool) -> Policy:
    """One batch of full-size views, the same for every frame."""
    first = best_view(problem, rows, keep_label).stages[0].views[0]
    others = tuple(
        view for part in problem.candidates for view in part if view != first and not view.size
    )
    survey = take_survey(problem, rows, (first,), others, _USUAL_POOL)
    chain = make_chain(survey, first, [int(budget.limit)], budget, 0)
    return climb(problem, rows, Ladder(chain, [1.0], 0.0), 1.0, keep_label)


def best_view(problem: Problem, rows: np.ndarray, keep_label: bool) -> Policy:
    """One full-size pass, and a temperature."""
    views = (
        (FIRST,)
        if keep_label
        else tuple(view for view in problem.candidates.first if not view.size)
    )
    best = _best_full_size(take_survey(problem, rows, views, (), 1.0), views)
    return tempered_mean(problem, rows, (best,), keep_label)


def _best_full_size(survey: Survey, firsts: tuple[View, ...]) -> View:
    """View 0, unless the labels show beyond doubt that another central view is better."""
    views = [view for view in firsts if not view.size]
    losses = label_losses(survey.scores[[survey.views.index(view) for view in views]])
    return views[
        losses.mean(axis=1).argmin() if sure_excess(losses, survey.samples)[0] > 1e-6 else 0
    ]


def usable_views(problem: Problem, budget: Budget, keep_label: bool) -> Candidates:
    """Where a miss is dear, a few images cannot show that small views are safe."""
    views = problem.candidates
    if keep_label:
        return Candidates((FIRST,), (*views.first[1:], *views.later))
    if (problem.costs or problem.careful) and budget.limit >= budget.cost(None, 1):
        return views.at_least_full(problem.preprocessing)
    return views


def _climbers(
    survey: Survey, views: Candidates, budget: Budget, gate: float, keep_label: bool
) -> Iterator[Climber]:
    layouts = _COARSE_LAYOUTS if budget.has_cheap_batches else [FINE_LAYOUT]
    one_size = not any(view.size for view in survey.views)
    small = [view for view in views.first if view.size]
    for first, layout, thrift in product(
        [_best_full_size(survey, views.first), *small], layouts, _THRIFTS[: 1 if one_size else None]
    ):
        yield Climber(
            survey, make_chain(survey, first, layout, budget, thrift), budget, gate, keep_label
        )


def _pool_share(budget: Budget) -> float:
    if budget.has_cheap_batches:  # the first stage may have several views
        return 1.0
    extra_passes = budget.limit / budget.cost(None, 1) - 1
    usual = max(_SMALLEST_POOL, _USUAL_POOL * min(1, extra_passes))
    return min(1, max(usual, extra_passes / _VIEWS_OF_A_CLIMBER))
