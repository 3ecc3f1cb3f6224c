"""A detector's boxes: formats, padding, fitting and skipping."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import edgetta
from edgetta.bundle.read import open_bundle
from edgetta.runtime.models import LoadedModels
from tests.runtime.test_classifier import FRAMES, assert_same
from tests.support import make_bundle, make_images, make_part, make_parts, make_spot_bundle

WIDE = np.concatenate(FRAMES[:8], axis=1).repeat(4, axis=0).repeat(4, axis=1)  # 512x64
XYWH = np.array([(64 * at + 3, 4, 56, 52) for at in range(8)], float)
FORMS = {
    "xywh": XYWH,
    "xyxy": np.hstack([XYWH[:, :2], XYWH[:, :2] + XYWH[:, 2:]]),
    "cxcywh": np.hstack([XYWH[:, :2] + XYWH[:, 2:] / 2, XYWH[:, 2:]]),
}


@pytest.fixture
def classifier(calibrated):
    with edgetta.load(calibrated, "cpu") as opened:
        yield opened


CROPS = [WIDE[4:56, int(x) :][:, :56] for x in XYWH[:, 0]]


@pytest.mark.parametrize("named", FORMS)
def test_each_format_is_read(classifier, named):
    found = classifier.predict_batch(WIDE, rois=FORMS[named], box_format=named)
    assert_same(found, classifier.predict_batch(CROPS, fit="squash"))


@pytest.mark.parametrize("rois", [XYWH, XYWH.tolist(), XYWH[:1]])
def test_bare_numbers_need_a_format(classifier, rois):
    for call in classifier.predict_batch, classifier.stream().predict_batch:
        with pytest.raises(edgetta.EdgettaError, match=r"box_format.*OpenCV.*Ultralytics"):
            call(WIDE, rois=rois)


def test_a_detectors_own_result_states_its_format(classifier):
    boxes = SimpleNamespace(xyxy=FORMS["xyxy"], xywh=FORMS["cxcywh"])
    expected = classifier.predict_batch(CROPS, fit="squash")
    for rois in boxes, SimpleNamespace(boxes=boxes):
        assert_same(classifier.predict_batch(WIDE, rois=rois), expected)
    one = SimpleNamespace(xyxy=FORMS["xyxy"][:1])
    assert_same([classifier.predict(WIDE, roi=one)], expected[:1])


def test_fractions_of_the_frame_are_never_classified(classifier):
    options = {"rois": [(0.1, 0.1, 0.9, 0.9)], "box_format": "xyxy"}
    assert classifier.predict_batch(WIDE, skip=True, **options) == [None]
    with pytest.raises(edgetta.EdgettaError, match="fractions of the frame"):
        classifier.predict_batch(WIDE, **options)


@pytest.mark.parametrize(("calibrated_fit", "label"), [(None, "defect"), ("center", "ok")])
def test_a_tall_box_is_kept_whole_unless_told_otherwise(tmp_path, calibrated_fit, label):
    random, bundle = np.random.default_rng(0), edgetta.Bundle(make_spot_bundle(tmp_path))
    bundle.calibrate(make_parts(random, 60, 60), policy="temperature", fit=calibrated_fit)
    bottle, box = make_part(random, 255, (2, 12), (96, 32)), (0, 0, 32, 96)
    with bundle.load("cpu") as classifier:
        assert classifier.predict(bottle, roi=box).label == label
        for call in classifier.predict_batch, classifier.stream().predict_batch:
            assert call(bottle, rois=[box], box_format="xywh")[0].label == label
        assert classifier.predict(bottle, roi=box, fit="center").label == "ok"


def test_pad_widens_each_side(classifier):
    padded = classifier.predict(WIDE, roi=(100, 20, 40, 30), pad=0.1)
    assert_same([padded], [classifier.predict(WIDE[17:53, 96:144], fit="squash")])


@pytest.mark.parametrize("fit", ["squash", "border"])
def test_fit_is_as_a_bundle_with_that_crop_mode(tmp_path, fit):
    bundle, other = make_bundle(tmp_path / "a"), make_bundle(tmp_path / "b", crop_mode=fit)
    boxes = {"rois": [(0, 0, 20, 60), (70, 9, 99, 30)], "box_format": "xywh"}
    expected = edgetta.load(other, policy="tta-4").predict_batch(WIDE, **boxes)
    assert_same(
        edgetta.load(bundle, policy="tta-4").predict_batch(WIDE, **boxes, fit=fit), expected
    )


def test_a_policy_keeps_the_fit_that_it_was_calibrated_with(tmp_path):
    images, labels = make_images(80)
    data, bundle = (images.repeat(3, axis=1), labels), edgetta.Bundle(make_bundle(tmp_path))
    top1 = bundle.calibrate(data, policy="temperature", fit="squash").after.top1
    assert np.mean([p.index for p in bundle.load().predict_batch(data[0])] == labels) == top1
    single, default = bundle.bench(data, policy="default").policies
    assert default.scores.top1 == top1 > single.scores.top1 + 0.15
    assert bundle.bench(data, policy="single", fit="squash").policies[0].scores.top1 == top1


def test_skip_gives_none_for_an_empty_box_and_stats_count_calls_apart(classifier):
    rois = [XYWH[0], (9.1, 9.1, 0.2, 0.2), (np.nan, 0, 5, 5), (600, 0, 5, 5), XYWH[1]]
    first, *empty, last = classifier.predict_batch(WIDE, rois=rois, box_format="xywh", skip=True)
    assert_same([first, last], classifier.predict_batch(WIDE, rois=XYWH[:2], box_format="xywh"))
    classifier.predict(WIDE)
    stats = classifier.stats()
    assert (empty, stats.calls, stats.boxes, stats.skipped, stats.frames) == (
        [None] * 3,
        3,
        7,
        3,
        5,
    )


@pytest.mark.parametrize(
    ("roi", "reason"),
    [
        ((2, 2, 0, 5), "covers no pixel"),
        ((8, 8, -4, 2), "covers no pixel"),
        ((512, 0, 5, 5), "covers no pixel"),
        ((0.1, 0.1, 0.3, 0.3), "in pixels"),
        ((0, 0, math.nan, 5), "not finite"),
        ((-math.inf, 0, math.inf, 5), "not finite"),
        ((0, 0, 5), "must be"),
        ((0, 0, 10**400, 5), "must be"),
        (None, "must be"),
    ],
)
def test_a_bad_box_is_refused_by_name(classifier, roi, reason):
    with pytest.raises(edgetta.EdgettaError, match=rf"rois\[2\].*{reason}"):
        classifier.predict_batch(WIDE, rois=[*XYWH[:2], roi], box_format="xywh")


@pytest.mark.parametrize("option", [{"box_format": "ltrb"}, {"pad": -1}, {"fit": "stretch"}])
def test_a_bad_option_is_named(classifier, option):
    with pytest.raises(edgetta.EdgettaError, match=next(iter(option))):
        classifier.predict_batch(WIDE, rois=XYWH, **{"box_format": "xywh"} | option)


def test_boxes_are_served_in_order_until_the_deadline_and_again_after_a_stall(calibrated, machine):
    models = LoadedModels(open_bundle(calibrated), "cpu")
    classifier = edgetta.Classifier(models, deadline_ms=20, clock=lambda: machine.now)

    def answered():
        answers = classifier.predict_batch(
            WIDE, rois=np.tile(XYWH, (25, 1)), box_format="xywh", skip=True
        )
        count = 200 - answers.count(None)
        assert all(p.passes == 1 for p in answers[:count])
        return count

    assert 15 <= answered() <= 20 and not classifier.stats().late_calls
    machine.pace = 0.1
    answered()
    machine.pace = 0.001
    counts = [answered() for _ in range(70)]
    assert min(counts) >= 1 and counts[-1] >= 15 and classifier.stats().late_calls == 1


@pytest.mark.parametrize("with_data", [False, True])
def test_bench_times_whole_calls(calibrated, val_set, monkeypatch, with_data):
    monkeypatch.setattr("edgetta.bench.run._TIMED_FRAMES", 4)
    bundle, data = edgetta.Bundle(calibrated), val_set if with_data else None
    for deadline, answered in (1e6, 7), (0, 0):
        result = bundle.bench(data, policy="default", boxes=7, deadline_ms=deadline)
        assert [row["boxes_answered"] for row in result.to_dict()["policies"]] == [answered] * 2
    assert "whole call of 7 boxes" in str(result)


def test_a_set_of_boxes_is_calibrated_and_scored_as_boxes_are_run(tmp_path):
    """Each defect lies at the end of its box, where the model's own crop would lose it."""
    random, table = np.random.default_rng(0), tmp_path / "set.csv"
    parts = [make_part(random, at % 2 * 160, (30, 4), (64, 128)) for at in range(60)]
    Image.fromarray(picture := np.vstack(parts)).save(tmp_path / "all.png")
    corners = [(0, 64 * at, 128, 64 * at + 64) for at in range(60)]
    rows = [
        f"all.png,{['ok', 'defect'][at % 2]},{at},{','.join(map(str, box))}"
        for at, box in enumerate(corners)
    ]
    table.write_text("\n".join(["path,label,group,x1,y1,x2,y2", *rows]))
    bundle = edgetta.Bundle(make_spot_bundle(tmp_path / "bundle", crop_mode="center"))
    answers = bundle.load("cpu").predict_batch(picture, rois=corners, box_format="xyxy")
    assert [answer.index for answer in answers] == [0, 1] * 30
    for live in {}, {"deadline_ms": 1000}:
        assert bundle.bench(table, policy="single", **live).policies[0].scores.top1 == 1
    assert bundle.calibrate(table, policy="temperature").policy.fit == "squash"
