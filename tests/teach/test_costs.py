"""A lesson changes confidence, and with it what a policy with costs flags."""

import numpy as np
import pytest

from edgetta import EdgettaError
from edgetta.teach.harm import Comparison, find_false_alarms
from edgetta.teach.refit import balanced, with_few_repeats
from tests.support import make_images, named


@pytest.mark.parametrize(("taught", "repeats"), [(4, 1), (8, 2), (40, 10)])
def test_a_small_lesson_has_little_say_in_the_temperature(taught, repeats):
    lesson = np.repeat([0, 1], [400, taught])
    rows = balanced(np.arange(len(lesson)), np.arange(len(lesson)) % 2, lesson)
    assert np.bincount(with_few_repeats(rows, lesson)).tolist() == [1] * 400 + [repeats] * taught


@pytest.mark.parametrize(
    ("flagged", "may_rise", "is_harm"),
    [(30, False, False), (60, False, True), (60, True, False), (95, True, True)],
)
def test_many_more_false_alarms_are_harm(flagged, may_rise, is_harm):
    at = np.arange(100)
    old = Comparison(0 * at, at >= 20, (at < flagged).astype(int), np.ones(100))
    assert bool(find_false_alarms(old, [1], may_rise)) == is_harm


def test_a_lesson_after_which_all_would_be_flagged_is_not_saved(bundle, lesson, monkeypatch):
    bundle.calibrate(named(*make_images(200, seed=4)), cost={"class1": 5}, policy="temperature")
    monkeypatch.setattr("edgetta.calibrate.staged.stages.fit_temperature", lambda *_: 1000.0)
    with pytest.raises(EdgettaError, match="costs would flag 150 of 150 ordinary old images"):
        bundle.teach(lesson)


def test_a_lesson_says_what_share_is_right_and_accepted_under_costs(bundle, lesson):
    images, labels = make_images(200, seed=4)
    bundle.calibrate(named(images, labels), cost={"class1": 20}, policy="temperature")
    with bundle.load() as classifier:
        answers = classifier.predict_batch(images)
    usable = np.mean([p.accepted and p.index == at for p, at in zip(answers, labels, strict=True)])
    taught = bundle.teach(lesson)
    assert usable < taught.old.before and f"and from {usable:.1%} to" in taught.notes[0]
