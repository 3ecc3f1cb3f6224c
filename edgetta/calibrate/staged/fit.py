"""The default policy, in four steps that each have a file.

1. `survey` runs the candidate looks, and estimates what is probably true of each image.
2. `chains` puts the looks in order, after each one that might go first.
3. `gates` chooses how many frames go on to each stage, within the budget. The best chain wins.
4. `stages` turns it into thresholds on the real logits, and fits the temperatures.

Looks are mixed as a weighted mean of log-probabilities, which has a better likelihood than a mean
of probabilities. Stress is the margin alone: a fitted gate ranks frames no better.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from edgetta.calibrate.problem import Problem
from edgetta.calibrate.staged.budget import ONE_PASS, Budget
from edgetta.calibrate.staged.candidates import Candidates
from edgetta.calibrate.staged.chains import make_chain
from edgetta.calibrate.staged.constants import (
    COARSE_LAYOUTS,
    COST_EXPONENTS,
    LEAST_IMAGES_FOR_SMALL,
    SMALLEST_POOL,
    USUAL_EXTRA_PASSES,
    USUAL_POOL,
)
from edgetta.calibrate.staged.gates import GatedChain, GateSearch
from edgetta.calibrate.staged.stages import build_policy, tempered_mean
from edgetta.calibrate.staged.survey import Survey, label_losses, sure_excess, take_survey
from edgetta.policy.looks import Look, Network
from edgetta.policy.presets import FINE_LAYOUT
from edgetta.policy.schema import MAIN, SECOND, Policy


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
    if len(rows) < LEAST_IMAGES_FOR_SMALL:
        problem = replace(problem, needs_full_size_first_view=True)
    problem, looks = (
        problem.with_model_temperatures(rows),
        usable_looks(problem, budget, keep_label),
    )
    if all(look.network == ONE_PASS for look in looks.first) and budget.limit <= budget.one_pass:
        return {budget.limit: best_view(problem, rows, keep_label)}
    survey = take_survey(problem, rows, looks.first, looks.later, _pool_share(budget))
    temperature = survey.temperature if problem.costs else 1.0  # costs need true probabilities
    best: dict[float, GatedChain] = {}
    for search in _gate_searches(survey, looks, budget, temperature, keep_label):
        for limit in budget.limit, *others:
            gated = search.within(limit, len(rows))
            if gated and (limit not in best or gated.worth > best[limit].worth + 1e-7):
                best[limit] = gated
    policies = {
        limit: build_policy(problem, rows, gated, temperature, keep_label)
        for limit, gated in best.items()
    }
    if any(look.model != MAIN for look in survey.looks) and policies[budget.limit].models == (
        MAIN,
    ):
        # A second model that is not used should not have swayed the judge either.
        alone = replace(
            problem, candidates=problem.candidates.where(lambda look: look.model == MAIN)
        )
        return fit_budgets(alone, rows, budget, keep_label, others)
    return policies


def fit_static(problem: Problem, rows: np.ndarray, budget: Budget, keep_label: bool) -> Policy:
    """Full-size looks, the same for every frame: a batch of the main model's, and then one of any
    second model's."""
    problem, first = (
        problem.with_model_temperatures(rows),
        best_view(problem, rows, keep_label).looks[0],
    )
    others = tuple(
        look for part in problem.candidates for look in part if look != first and not look.view.size
    )
    survey = take_survey(problem, rows, (first,), others, USUAL_POOL)
    chains = [make_chain(survey, first, [int(budget.limit)], budget, 0, [MAIN])]
    if (beside_second := int(budget.limit - problem.passes.get(Network(SECOND), budget.limit))) > 0:
        chains.append(make_chain(survey, first, [beside_second, 1], budget, 0, [SECOND]))
    losses = label_losses(np.stack([chain[-1].scores for chain in chains]))
    chain = chains[-1] if sure_excess(losses, survey.samples)[0] > 1e-6 else chains[0]
    gated = GatedChain(chain, [np.inf] * len(chain), 0.0)
    return build_policy(problem, rows, gated, 1.0, keep_label)


def best_view(problem: Problem, rows: np.ndarray, keep_label: bool) -> Policy:
    """One full-size pass, and a temperature."""
    firsts = problem.candidates.first[: 1 if keep_label else None]
    looks = tuple(look for look in firsts if look.network == ONE_PASS)
    best = _best_full_size(take_survey(problem, rows, looks, (), 1.0), looks)
    return tempered_mean(problem, rows, (best.view,), keep_label)


def _best_full_size(survey: Survey, firsts: tuple[Look, ...], model: str = MAIN) -> Look:
    """View 0, unless the labels show beyond doubt that another central view is better."""
    looks = [look for look in firsts if look.network == Network(model)]
    losses = label_losses(survey.scores[[survey.looks.index(look) for look in looks]])
    is_beaten = sure_excess(losses, survey.samples)[0] > 1e-6
    return looks[losses.mean(axis=1).argmin() if is_beaten else 0]


def usable_looks(problem: Problem, budget: Budget, keep_label: bool) -> Candidates:
    """Where a miss is dear, a few images cannot show that small views are safe."""
    first, later = looks = problem.candidates
    if keep_label:
        return Candidates(first[:1], (*first[1:], *later))
    if (problem.costs or problem.needs_full_size_first_view) and budget.limit >= budget.one_pass:
        passes = problem.passes
        first, later = looks.where(lambda look: passes[look.network] >= passes[Network(look.model)])
        cheap = tuple(look for look in first if passes[look.network] < 1)  # a small second model's
        return Candidates(tuple(look for look in first if look not in cheap), (*cheap, *later))
    return looks


def _gate_searches(
    survey: Survey, looks: Candidates, budget: Budget, temperature: float, keep_label: bool
) -> Iterator[GateSearch]:
    """With two models, each is tried first, and both with the other and alone."""
    models = dict.fromkeys(look.model for look in survey.looks)
    leading = dict.fromkeys(look.model for look in looks.first)
    firsts = [_best_full_size(survey, looks.first, model) for model in leading]
    firsts += [look for look in looks.first if look.view.size]
    layouts = COARSE_LAYOUTS if budget.has_cheap_batches else [FINE_LAYOUT]
    costs_differ = any(look.network != ONE_PASS for look in survey.looks)
    for first, layout, exponent in product(firsts, layouts, COST_EXPONENTS[: 1 + costs_differ]):
        for used in dict.fromkeys([(first.model,), tuple(models)]):
            chain = make_chain(survey, first, layout, budget, exponent, used)
            yield GateSearch(survey, chain, budget, temperature, keep_label)


def _pool_share(budget: Budget) -> float:
    if budget.has_cheap_batches:  # the first stage may have several looks
        return 1.0
    extra_passes = budget.limit / budget.one_pass - 1
    usual = max(SMALLEST_POOL, USUAL_POOL * min(1, extra_passes))
    return min(1, max(usual, extra_passes / USUAL_EXTRA_PASSES))
