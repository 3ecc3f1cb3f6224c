"""A certified miss rate, and classes whose share on the line is not their share in the images."""

import re

import numpy as np
import pytest

import edgetta
from edgetta import EdgettaError
from edgetta.calibrate.acceptance import RISK
from edgetta.calibrate.max_miss import with_max_miss
from edgetta.data.sets import LabelledSet
from edgetta.policy.looks import Outputs
from edgetta.policy.presets import FIRST, FLIP
from edgetta.policy.schema import Policy, Route, Stage
from edgetta.replay.bank import Replayer
from tests.support import make_bundle, make_images, make_part, make_parts, make_spot_bundle, named

DRAWS, RATE = 1000, 0.1
STAGES = Stage((FIRST,), routes=(Route(1, 0.5),)), Stage((FLIP,), (1.0, 1.0), "log")


class Line(Replayer):
    """Each look's lead for a defect is its part's, which is normal, plus a little of its own."""

    def __init__(self, seed, parts, frames):
        random, groups = np.random.default_rng(seed), np.arange(2 * parts).repeat(frames)
        labels, digests = groups % 2, [b"%d" % at for at in range(len(groups))]
        super().__init__(
            LabelledSet(("ok", "defect"), labels, ("",) * len(groups), groups, digests, None), 2
        )
        leads = random.normal(0, 2, 2 * parts)[groups] + 4 * labels - 2
        self.leads = leads[:, None] + random.normal(0, 0.5, (len(groups), 2))

    def outputs(self, looks, rows, want=0):
        leads = self.leads[rows][:, [int(look.view.flip) for look in looks]]
        return Outputs(np.stack([0 * leads, leads], 2).astype(np.float32))


def false_certificates(parts, frames, admit=None):
    """Of `DRAWS`, and the mean true miss rate. The truth is from 200,000 other defects."""
    policy, world = Policy(STAGES, costs=(1.0, 3.0)), Line(DRAWS, 200_000, 1)
    certified = []
    for seed in range(DRAWS):
        line = Line(seed, parts, frames)
        certified.append(with_max_miss(policy, {1: RATE}, line, [line.rows], RISK))
    made = world.replay(certified[0], world.rows[1::2], None, admit)
    odds = np.sort((made.probs[:, 0] / made.probs[:, 1])[made.accepted])
    rates = (len(odds) - np.searchsorted(odds, [each.costs[1] for each in certified])) / 200_000
    return int((rates > RATE).sum()), rates.mean()


@pytest.mark.parametrize("parts, frames", [(200, 1), (60, 8)], ids=["single", "groups"])
def test_a_miss_rate_is_rarely_certified_falsely(parts, frames):
    false, mean = false_certificates(parts, frames)
    print(f"{false} of {DRAWS}, mean {mean:.3f}")
    assert false <= RISK * DRAWS and mean > 0.01


def test_it_holds_under_a_deadline_since_an_answer_cut_short_is_not_accepted():
    from edgetta.calibrate.acceptance import _after_views

    false, _ = false_certificates(200, 1, _after_views(Policy(STAGES), 1))
    print(f"{false} of {DRAWS}")
    assert false <= RISK * DRAWS


def test_the_promise_holds_on_other_images_and_in_streams(tmp_path):
    bundle = edgetta.Bundle(make_bundle(tmp_path / "bundle"))
    found = bundle.calibrate(named(*make_images(1600)), max_miss={"class1": 0.05}, budget=2)
    assert str(found).splitlines()[1].startswith("'class1': ") and "At most 5%" in str(found)
    assert len(found.policy.stages) > 1
    images, labels = make_images(4000, seed=9)
    for limit in None, 1:
        with bundle.load(max_passes=limit) as classifier:
            answers = list(map(classifier.stream().predict, images[labels == 1]))
        assert np.mean([p.accepted and p.index != 1 for p in answers]) <= 0.05
        assert not any(p.age or (p.accepted and p.stop == "budget") for p in answers)
    assert bundle.info().to_dict()["policies"]["default"]["max_miss"] == {"class1": 0.05}


def test_too_few_defects_are_told_what_can_be_promised(tmp_path):
    bundle = edgetta.Bundle(make_spot_bundle(tmp_path / "bundle"))
    images, labels = make_parts(np.random.default_rng(0), 100, 40)
    data = images, np.array(["ok", "defect"])[labels], np.arange(140)
    with pytest.raises(EdgettaError, match=r"takes 72 .* there are 40.*Add 32 more.*defect=0.09"):
        bundle.calibrate(data, max_miss="defect=0.05")
    for budget in {"budget": 0.75}, {"budget_ms": 0.001}:
        with pytest.raises(EdgettaError, match="under one full-size pass"):
            bundle.calibrate(data, max_miss="defect=0.09", **budget)
    assert not bundle.policies
    (count,) = bundle.calibrate(data, max_miss="defect=0.09").misses
    assert (count.missed, count.images, count.others) == (0, 40, 100) and count.false_alarms < 30


def test_confidence_is_true_at_the_stated_share(tmp_path):
    bundle = edgetta.Bundle(make_bundle(tmp_path / "bundle", classes=2))
    images, labels = make_images(9000, classes=2, seed=9)
    on_the_line = (labels == 0) | (np.arange(9000) < 180)

    def flagged(**options):
        bundle.calibrate(named(*make_images(600, classes=2)), budget=1, **options)
        with bundle.load() as classifier:
            return np.mean([p.probs[1] for p in classifier.predict_batch(images[on_the_line])])

    assert flagged() > 0.04 and 0.014 < flagged(class_share={"class1": 0.02}) < 0.026
    assert "shares of its --class-share" in str(bundle.bench(named(images[:40], labels[:40])))


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"max_miss": "class1=5"}, "--max-miss has '5'"),
        ({"max_miss": "class1=0.1", "target_accuracy": 0.9}, "neither"),
        ({"max_miss": "class1=0.1", "cost": "class1=3"}, "has a --cost"),
        ({"class_share": ["class0=0.6", "class1=0.6"]}, "add up to 1.2"),
    ],
)
def test_bad_requests_are_refused(tmp_path, options, cause):
    with pytest.raises(EdgettaError, match=cause):
        edgetta.Bundle(make_bundle(tmp_path / "b")).calibrate(named(*make_images(80)), **options)


def test_the_whole_frame_is_tried_where_a_crop_cuts_defects_off(tmp_path):
    bundle = edgetta.Bundle(make_spot_bundle(tmp_path / "bundle"))
    images, labels = make_parts(np.random.default_rng(0), 100, 100, at=(30, 3), shape=(64, 128))
    images[100::3] = make_parts(np.random.default_rng(1), 0, 34, at=(30, 60), shape=(64, 128))[0]
    data = images, np.array(["ok", "defect"])[labels], np.arange(200)
    assert "cuts off 50% of your typical image" in str(bundle.calibrate(data, policy="temperature"))
    found = bundle.calibrate(data, budget=1)
    assert found.policy.looks[0].view.anchor == "frame" and found.after.gain > 0.15


def test_bench_warns_where_the_miss_rate_does_not_hold(tmp_path, caplog):
    bundle, random = edgetta.Bundle(make_spot_bundle(tmp_path)), np.random.default_rng(0)
    images, labels = make_parts(random, 100, 100)
    bundle.calibrate((images, labels, np.arange(200)), max_miss="defect=0.05")
    bundle.bench((images, labels), policy=["default"])
    assert "misses its target" not in caplog.text
    images[-20:] = [make_part(random) for _ in range(20)]
    bundle.bench((images, labels), policy=["default"])
    assert re.search(r"it passes 2\d of 100 images of 'defect', over 5%", caplog.text)
