"""What calibration must not accept or save."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import edgetta
from edgetta.backends.cpu import cpu_session
from tests.support import make_bundle, make_images, make_part, make_parts, make_spot_bundle

RANDOM = np.random.default_rng(0)
BLANK = [
    *(np.full((16, 16, 3), level, np.uint8) for level in (0, 128, 255, (200, 30, 30))),
    RANDOM.integers(0, 6, (16, 16, 3), np.uint8),
    np.where(RANDOM.random((16, 16, 1)) < 0.97, 255, make_images(1)[0][0]).astype(np.uint8),
]


@pytest.mark.parametrize("policy", ["staged", "temperature", "sa-tts"])
def test_every_policy_rejects_blank_frames_and_keeps_good_ones(tmp_path, val_set, policy):
    bundle = edgetta.Bundle(make_bundle(tmp_path))
    bundle.calibrate(val_set, policy=policy)
    with bundle.load("cpu") as classifier:
        for call in classifier.predict, classifier.stream().predict:
            assert {call(frame).reason for frame in BLANK} == {"bad frame"}
        reasons = [p.reason for p in classifier.predict_batch(make_images(500, seed=9)[0])]
    assert reasons.count("bad frame") < 5


def on_white(images, sides):
    """The middle of each image, as a square of its side in a white frame."""
    frames = np.full_like(images, 255)
    for frame, image, side in zip(frames, images, sides, strict=True):
        middle = slice(32 - side // 2, 32 + side // 2)
        frame[middle, middle] = image[middle, middle]
    return frames


def test_overexposure_is_rejected_though_good_images_are_mostly_white(tmp_path):
    random, bundle = np.random.default_rng(2), edgetta.Bundle(make_spot_bundle(tmp_path / "b"))
    images, labels = make_parts(random, 300, 300, at=(30, 30))
    order = random.permutation(600)
    frames, labels = on_white(images[order], random.integers(20, 48, 600)), labels[order]
    bundle.calibrate((frames[:300], labels[:300]), policy="temperature")
    traces = random.random((20, 64, 64, 1)) < 0.07
    overexposed = np.where(traces, random.integers(120, 240, (20, 64, 64, 3)), 255).astype(np.uint8)
    with bundle.load("cpu") as classifier:
        assert {p.reason for p in classifier.predict_batch(overexposed)} == {"bad frame"}
        assert sum(not p.accepted for p in classifier.predict_batch(frames[300:])) < 3
    session = cpu_session(bundle.package(tmp_path / "a.onnx", frame_size=64).path)
    for frame, accepted in (overexposed[0], False), (frames[300], True):
        assert session.run(["accepted"], {"frame": frame[None]})[0].item() == accepted


@pytest.mark.parametrize(
    "settings", [{"crop_mode": "border"}, {"crop_pct": 1.15, "mean": (0.1, 0.1, 0.1)}]
)
@pytest.mark.parametrize("shape", [(16, 48), (40, 10)])
def test_padding_lends_a_blank_frame_no_contrast(tmp_path, val_set, settings, shape):
    bundle = edgetta.Bundle(make_bundle(tmp_path, **settings))
    bundle.calibrate(val_set, policy="temperature")
    frames = [np.full((*shape, 3), level, np.uint8) for level in (0, 60, 200, 255)]
    picture = np.asarray(Image.fromarray(make_images(1)[0][0]).resize(shape[::-1]))
    reasons = [p.reason for p in bundle.load("cpu").predict_batch([*frames, picture])]
    assert reasons == ["bad frame"] * 4 + [None]


def test_a_policy_of_format_1_is_told_how_to_reject_them(caplog):
    edgetta.load(Path(__file__).parents[1] / "bundle/format-1/bundle", "cpu").close()
    assert "accepts blank ones. Run: edgetta calibrate" in caplog.text


def test_with_costs_the_first_view_keeps_the_edges(tmp_path):
    random, bundle = np.random.default_rng(1), edgetta.Bundle(make_spot_bundle(tmp_path))
    images, labels = make_parts(random, 200, 100)
    images[:20, :3, :3] = 130, 40, 60  # glare in a corner, which a zoom is rid of
    at_the_edge = [make_part(random, 110, (61, x)) for x in range(0, 58, 3)]
    for cost, found in (None, {"ok"}), ({"defect": 5}, {"defect"}):
        bundle.calibrate((images, labels), cost=cost, budget=1)
        assert {p.label for p in bundle.load("cpu").predict_batch(at_the_edge)} == found


def test_a_policy_that_flags_every_part_is_refused(tmp_path, val_set):
    bundle = edgetta.Bundle(make_bundle(tmp_path))
    with pytest.raises(edgetta.EdgettaError, match=r"would flag \d+ of 225 ordinary"):
        bundle.calibrate(val_set, policy="temperature", cost={"class0": 1e5})
    assert bundle.policies == ()


@pytest.mark.parametrize("cost", [20, 2.5, [20], {"class0": "much"}])
def test_costs_without_classes_are_named(calibrated, val_set, cost):
    with pytest.raises(edgetta.EdgettaError, match="cost"):
        edgetta.Bundle(calibrated).calibrate(val_set, cost=cost)


def test_a_columns_cost_does_not_depend_on_the_other_columns(tmp_path):
    bundle, data = edgetta.Bundle(make_spot_bundle(tmp_path)), make_parts(RANDOM, 150, 100)
    for name, cost in ("mild", 2), ("harsh", 20):
        bundle.calibrate(data, policy="temperature", cost={"defect": cost}, name=name)
    unseen = make_parts(RANDOM, 100, 100)
    two, three = (
        bundle.bench(unseen, policy=names).to_dict()["policies"][0]["mean_costs"]
        for names in (["mild"], ["mild", "harsh"])
    )
    assert len(three) == 2 and three.items() > two.items() and min(three.values()) > 0
