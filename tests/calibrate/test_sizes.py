"""Views of other input sizes, from calibration to live answers."""

import shutil

import numpy as np
import pytest
from msgspec.structs import replace

import edgetta
from edgetta.bundle.read import open_bundle
from edgetta.calibrate.fitter import Fitter
from edgetta.calibrate.staged.stages import tempered_mean
from edgetta.data.sets import open_set
from edgetta.imaging.views import View
from edgetta.policy.schema import Policy, Stage
from edgetta.policy.words import describe_policy
from edgetta.replay.bank import Bank
from edgetta.runtime.models import LoadedModels
from tests.support import fit_policy, make_bundle, make_graph, make_images, make_resizable_bundle

FRAMES, LABELS = make_images(600, seed=1)


def policy_of(bundle):
    return open_bundle(bundle).manifest.policies["default"].policy


def passes(bundle, **limits):
    with edgetta.load(bundle, **limits) as classifier:
        return np.array([classifier.predict(frame).passes for frame in FRAMES])


def test_a_view_costs_its_share_of_the_pixels_and_live_equals_replay(thrifty):
    policy, live = policy_of(thrifty), passes(thrifty)
    assert len(policy.stages) > 1 and policy.stages[0].size in [(8, 8), (12, 12)]
    assert [s.pass_cost for s in policy.stages] == [
        np.prod(s.size or 256) / 256 for s in policy.stages
    ]
    assert live.min() == policy.stages[0].pass_cost < live.mean() < 0.8
    bank = Bank(LoadedModels(open_bundle(thrifty), "cpu"), open_set((FRAMES, LABELS)))
    np.testing.assert_allclose(bank.replay(policy).passes, live)


def test_the_limits_may_be_under_one_pass(thrifty):
    first, free = policy_of(thrifty).stages[0].pass_cost, passes(thrifty)
    assert set(passes(thrifty, max_passes=first)) == set(passes(thrifty, deadline_ms=0)) == {first}
    assert passes(thrifty, max_passes=1.4).max() <= 1.4 < free.max()
    limit = (first + free.mean()) / 2
    assert passes(thrifty, max_mean_passes=limit).mean() == pytest.approx(limit, rel=0.05)
    with pytest.raises(edgetta.EdgettaError, match=f"at least {first:g}"):
        edgetta.load(thrifty, max_passes=0.1)


def test_a_stream_counts_sizes_and_keeps_the_cap(thrifty):
    first = policy_of(thrifty).stages[0].pass_cost
    with edgetta.load(thrifty) as free, edgetta.load(thrifty, max_passes=first) as capped:
        new = [free.stream().predict(frame).passes for frame in FRAMES[:100]]
        assert new == [free.predict(frame).passes for frame in FRAMES[:100]]
        assert min(new) == first < max(new)
        stream = capped.stream()
        assert {stream.predict(frame).passes for frame in FRAMES[:30].repeat(4, 0)} == {0, first}


def test_the_neighbouring_budgets_and_the_sizes_are_printed(tmp_path, val_set):
    result = fit_policy(make_resizable_bundle(tmp_path / "b"), val_set, budget=0.75)
    rows = result.to_dict()["budgets"]
    assert [row["budget"] for row in rows] == [0.5, 0.75, 1]
    assert rows[0]["passes"] < rows[1]["passes"] == result.after.passes < rows[2]["passes"]
    assert "budget, in passes" in str(result) and "px, which costs 0." in str(result)


def test_a_kept_label_starts_from_view_0(thrifty, tmp_path, val_set):
    bundle = shutil.copytree(thrifty, tmp_path / "b")
    assert fit_policy(bundle, val_set, keep_label=True).policy.stages[0].views == (View(),)
    with pytest.raises(edgetta.EdgettaError, match="keep-label starts from the full-size view"):
        fit_policy(bundle, val_set, keep_label=True, budget=0.9)


def test_speed_is_not_bought_with_a_costly_class(thrifty, tmp_path):
    """Its mark is a one-pixel check, which a smaller view averages away."""
    torch = pytest.importorskip("torch")

    class Inspector(torch.nn.Module):
        def forward(self, x):
            roughness = (x[..., 1:] - x[..., :-1]).abs().mean((1, 2, 3))
            return torch.stack([1 - roughness, roughness - 1], 1) * 9

    labels = (np.arange(200) % 10 == 0).astype(int)
    pixels = np.random.default_rng(0).normal(128, 2, (200, 16, 16, 3))
    pixels[labels == 1, :, ::2] += 75
    settings = {"labels": ["ok", "defect"], "input_size": 16, "mean": 0.5, "std": 0.25}
    bundle = edgetta.Bundle.export(Inspector(), tmp_path / "b", **settings)
    data = pixels.astype(np.uint8), labels
    assert bundle.calibrate(data, budget=1, cost={"defect": 20}).after.top1 == 1
    with pytest.raises(edgetta.EdgettaError, match=r"'defect' where one full-size pass finds 20"):
        bundle.calibrate(data, budget=0.4, cost={"defect": 2})


def test_a_confidence_that_cannot_be_calibrated_is_not_saved(tmp_path, val_set):
    bundle = make_bundle(tmp_path / "b", graph=make_graph(scale=16 * 3000))
    with pytest.raises(edgetta.EdgettaError, match="cannot be calibrated"):
        fit_policy(bundle, val_set, budget=1.5)
    assert edgetta.Bundle(bundle).policies == ()


def test_a_moved_first_view_is_said_in_words():
    zoom = View("box", 0.0625, 0.0625, 0.875, 0.875)
    assert "a central zoom, which spans 87.5%" in describe_policy(Policy((Stage((zoom,)),)))
    whole = describe_policy(Policy((Stage((View("box", 0, 0, 1, 1),)),)))
    assert whole == "Every frame gets a full-width view in place of the plain view."
    with pytest.raises(ValueError, match="several sizes"):
        Policy((Stage((zoom, replace(zoom, size=(8, 8))), (1.0, 1.0)),))


def test_views_that_lose_to_an_affordable_plain_pass_are_not_saved(tmp_path, val_set, monkeypatch):
    def unlucky(fitter, rows):
        return {fitter.budget.limit: tempered_mean(fitter.problem, rows, (corner,), False)}

    corner, bundle = (
        View(width=0.5, height=0.5),
        edgetta.Bundle(make_resizable_bundle(tmp_path / "bundle")),
    )
    monkeypatch.setattr(Fitter, "with_neighbours", unlucky)
    with pytest.raises(edgetta.EdgettaError, match="against one plain pass"):
        bundle.calibrate(val_set, budget=1, holdout=0.7)
    assert not bundle.policies
    bundle.calibrate(val_set, budget=1, policy="temperature")
    assert bundle.policies == ("default",)


def test_few_images_choose_no_small_first_view_where_a_full_one_is_affordable(tmp_path):
    bundle = edgetta.Bundle(make_resizable_bundle(tmp_path / "bundle"))
    bundle.calibrate((FRAMES[:100], LABELS[:100]), budget=1)
    assert not policy_of(bundle.path).looks[0].view.size
