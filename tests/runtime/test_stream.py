import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import edgetta
from edgetta.backends.cpu import CpuBackend
from edgetta.bundle.read import open_bundle, parse_manifest
from edgetta.calibrate.presets import PRESETS
from edgetta.data.sets import open_set
from edgetta.imaging.boxes import Regions
from edgetta.imaging.change import as_rgb, measure_change, sample
from edgetta.imaging.frames import describe_array
from edgetta.policy.schema import Streaming
from edgetta.replay.bank import Bank
from edgetta.replay.tracks import TrackReplay, steadiness
from edgetta.runtime.models import LoadedModels
from tests.runtime.test_classifier import assert_same
from tests.support import (
    make_bundle,
    make_bundle_with_features,
    make_graph,
    make_images,
    make_part,
    make_parts,
    make_resizable_bundle,
    make_spot_bundle,
    make_tracks,
    templates,
)

CLEAR = (128 + 70 * templates(4, 16)).clip(0, 255).astype(np.uint8)
ROW, CORNERS = np.hstack(CLEAR), np.array([(16 * at, 0, 16 * at + 16, 16) for at in range(4)])


def boxes(which=np.s_[:], **more):
    """As a detector gives them."""
    return SimpleNamespace(xyxy=CORNERS[which], **more)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return edgetta.Bundle(make_bundle(tmp_path_factory.mktemp("stream")))


@pytest.fixture
def classifier(bundle):
    with bundle.load("cpu") as classifier:
        yield classifier


def test_reused_answers_cost_nothing_and_own_their_arrays(classifier):
    stream = classifier.stream()
    first = stream.predict(CLEAR[2])
    first.probs[:] = 0
    second = stream.predict(CLEAR[2])
    assert (second.label, second.passes, second.age, second.stop) == ("class2", 0, 1, "reused")
    assert second.probs[2] == second.confidence == first.confidence
    stream.reset()
    assert stream.predict(CLEAR[2]).passes == 1
    assert classifier.stats().exits == {"confident": 2, "reused": 1}
    assert classifier.predict(CLEAR[1]).age == 0


def test_swapped_ids_get_their_new_labels_at_once(classifier):
    stream = classifier.stream()
    stream.predict_batch(ROW, rois=boxes(), ids=[0, "b", (1, 2), None])
    answers = stream.predict_batch(ROW, rois=boxes(), ids=["b", np.int64(0), (1, 2), None])
    assert [(p.index, p.passes) for p in answers] == [(0, 1), (1, 1), (2, 0), (3, 1)]
    assert stream.predict_batch(ROW, rois=[], ids=[]) == []


@pytest.mark.parametrize("name", ["id", "tracker_id"])
@pytest.mark.parametrize("untracked", [None, -1, np.float32(-1), 2**64 - 1])
def test_a_trackers_own_ids_are_taken_and_minus_one_is_no_track(classifier, name, untracked):
    stream, tracked = classifier.stream(), boxes(**{name: [7, untracked, untracked, 8]})
    stream.predict_batch(ROW, rois=tracked)
    answers = stream.predict_batch(ROW, rois=tracked)
    assert [(p.index, p.passes) for p in answers] == [(0, 0), (1, 1), (2, 1), (3, 0)]


@pytest.mark.parametrize("at", [(2, 2), (30, 30), (50, 13)])
def test_a_spot_on_a_still_part_is_seen_at_once(tmp_path, at):
    random = np.random.default_rng(0)
    stream = edgetta.load(make_spot_bundle(tmp_path), "cpu").stream()
    for lead in range(5, 10):
        stream.reset()
        before = [stream.predict(make_part(random)) for _ in range(lead)]
        assert sum(p.passes for p in before) <= 2
        assert stream.predict(make_part(random, 140, at)).label == "defect"


def test_with_costs_a_stream_answers_as_predict_unless_reuse_is_asked_for(tmp_path):
    random, bundle = np.random.default_rng(0), edgetta.Bundle(make_spot_bundle(tmp_path))
    bundle.calibrate(make_parts(random, 150, 50), policy="temperature", cost={"defect": 20})
    frames = [make_part(random, red) for red in np.arange(0, 120, 4).repeat(2)]
    with bundle.load("cpu") as classifier:
        stills = [(p.label, p.confidence) for p in map(classifier.predict, frames)]
        assert {label for label, _ in stills} == {"ok", "defect"}
        assert [(p.label, p.confidence) for p in map(classifier.stream().predict, frames)] == stills
        assert min(p.passes for p in map(classifier.stream(max_reuse=4).predict, frames)) == 0


def test_with_no_time_a_track_that_is_due_still_runs(classifier):
    stream = classifier.stream(max_reuse=2)
    answers = [stream.predict(CLEAR[0], deadline_ms=0) for _ in range(9)]
    assert [p.age for p in answers] == [0, 1, 2] * 3


def test_with_skip_an_answer_that_is_too_old_is_not_accepted(classifier):
    stream, hurry = classifier.stream(max_reuse=2), {"deadline_ms": 0, "skip": True}
    stream.predict_batch(ROW, rois=boxes([0]), ids=[0])
    calls = [stream.predict_batch(ROW, rois=boxes([0, 1]), ids=[0, 1], **hurry) for _ in range(4)]
    assert [(old.index, old.age, old.accepted, new) for old, new in calls] == [
        (0, age, age <= 2, None) for age in (1, 2, 3, 4)
    ]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_it_goes_on_after_an_exception_inside_a_call(classifier, monkeypatch, error):
    def fail(*_):
        raise error

    stream = classifier.stream()
    stream.predict_batch(ROW, rois=boxes([0, 1]), ids=[0, 1])
    for _ in range(12):
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr("edgetta.backends.cpu.CpuBackend.run", fail)
            stream.predict_batch(ROW, rois=boxes(), ids=[1, 0, 2, None])
    answers = stream.predict_batch(ROW, rois=boxes(), ids=[1, 0, 2, None])
    assert [(p.index, p.age) for p in answers] == [(at, 0) for at in range(4)]


@pytest.mark.parametrize("deadline_ms", [None, 0])
def test_a_covered_lens_is_never_hidden(tmp_path, deadline_ms):
    bundle = edgetta.Bundle(make_bundle_with_features(tmp_path))
    bundle.calibrate(make_images(400), reject_unknown=True)
    stream = bundle.load("cpu").stream()
    for image in make_images(20, seed=3)[0]:
        stream.reset()
        before = [stream.predict(image) for _ in range(3)]
        for level in 0, 128:
            covered = stream.predict(np.full_like(image, level), deadline_ms=deadline_ms)
            assert covered.reason == "bad frame"
        assert stream.predict(image).confidence == before[0].confidence


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([1], "1 ids for 2 boxes"),
        ([1, 1], "several boxes"),
        ([[1], 2], "unhashable"),
        (3, "sequence"),
    ],
)
def test_bad_ids_are_named(classifier, ids, cause):
    with pytest.raises(edgetta.EdgettaError, match=cause):
        classifier.stream().predict_batch(ROW, rois=boxes([0, 1]), ids=ids)


@pytest.mark.parametrize("max_reuse", [-1, 1.5, "4"])
def test_a_bad_max_reuse_is_named(classifier, max_reuse):
    with pytest.raises(edgetta.EdgettaError, match="max_reuse is"):
        classifier.stream(max_reuse)


def test_streams_on_several_threads_do_not_mix(classifier):
    def follow(seed):
        stream = classifier.stream()
        return [stream.predict(x).confidence for x in make_tracks(6, seed=seed)["images"]]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(follow, range(4))) == list(map(follow, range(4)))


@pytest.mark.parametrize(
    ("color", "shape", "chroma"),
    [("nv12", (48, 32), np.s_[32:]), ("yuyv", (32, 32, 2), np.s_[..., 1]), ("gray", (9, 7), ...)],
)
def test_a_change_of_colour_alone_is_seen(classifier, color, shape, chroma):
    stream, frame = classifier.stream(), np.full(shape, 100, np.uint8)
    while stream.predict(frame, color).age != 1:
        assert classifier.stats().frames < 20
    frame[chroma] = 160
    assert stream.predict(frame, color).passes == 1


@pytest.mark.parametrize("preset", PRESETS)
def test_unrelated_frames_get_the_answers_of_predict(tmp_path, preset):
    bundle, frames = (
        edgetta.Bundle(make_resizable_bundle(tmp_path / "a")),
        make_images(40, seed=5)[0],
    )
    second = make_bundle(tmp_path / "b", graph=make_graph(seed=1)) if "ensemble" in preset else None
    bundle.calibrate(make_images(100), policy=preset, second=second)
    with bundle.load("cpu") as classifier:
        stills = list(map(classifier.predict, frames))
        assert_same(list(map(classifier.stream(max_reuse=0).predict, frames)), stills)
        # With a memory too: here each frame is a new object.
        follow, whole = classifier.stream().predict_batch, boxes([0])
        followed = [follow(frame, rois=whole, ids=[at])[0] for at, frame in enumerate(frames)]
    for still, p in zip(stills, followed, strict=True):
        assert (p.label, p.passes, p.stage, p.stress) == (
            still.label,
            still.passes,
            still.stage,
            still.stress,
        )
        np.testing.assert_array_equal(p.probs, still.probs)


def test_a_scene_changes_by_the_same_amount_in_every_colour_format():
    cv2, scenes = pytest.importorskip("cv2"), CLEAR.repeat(4, 1).repeat(4, 2)

    def amounts(frames, color):
        described = [describe_array(frame, color) for frame in frames]
        samples = as_rgb(sample(Regions(described)), described[0])
        return measure_change(samples[:-1], samples[1:]).amount

    def nv12(scene):
        luma, chroma = np.split(cv2.cvtColor(scene, cv2.COLOR_RGB2YUV_I420), [64])
        return np.vstack([luma, chroma.reshape(2, -1).T.reshape(32, 64)])

    for frames, color in (scenes[..., ::-1], "bgr"), (map(nv12, scenes), "nv12"):
        np.testing.assert_allclose(amounts(frames, color), amounts(scenes, "rgb"), rtol=0.02)


def test_with_skip_boxes_are_not_even_sampled_once_the_time_is_up(classifier, monkeypatch):
    sampled = []
    monkeypatch.setattr(
        CpuBackend, "sample", lambda _, some: sampled.append(some.size) or sample(some)
    )
    stream, many = classifier.stream(), boxes([0] * 500, id=range(500))
    stream.predict_batch(ROW, rois=many)
    answers = stream.predict_batch(ROW, rois=many, deadline_ms=0, skip=True)
    assert sampled == [500, 64] and {(p.index, p.accepted) for p in answers[64:]} == {(0, False)}


def test_a_format_2_threshold_for_streams_is_no_longer_claimed():
    folder = Path(__file__).parents[1] / "bundle/format-2/bundle"
    stored = json.loads((folder / "edgetta.json").read_text())
    policy = stored["policies"]["certified"]["policy"]
    policy["stream"] = {"memory": 0.6, "temperature": 2.0, "accept_above": 0.5}
    read = parse_manifest(json.dumps(stored).encode(), folder).policies["certified"].policy
    assert read.stream == Streaming(memory=0.6)


def test_a_format_1_bundle_streams(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "bundle/format-1/bundle", tmp_path / "old")
    with edgetta.load(folder, "cpu") as classifier:
        stream = classifier.stream()
        assert np.mean([stream.predict(CLEAR[0]).passes for _ in range(60)]) < 0.4


def test_replay_gives_the_live_answers(bundle, classifier):
    data, stream = make_tracks(12), classifier.stream()
    live = [stream.predict(image) for image in data["images"]]
    with closing(LoadedModels(open_bundle(bundle), "cpu")) as models:
        replay = TrackReplay(Bank(models, open_set(data).aligned(bundle.labels)))
        policy = models.policy(None)[0]
        made = replay.run(policy, replay.tracks, replay.bank.replay(policy), with_ids=False)
    assert made.passes.tolist() == [p.passes for p in live]
    np.testing.assert_allclose(made.probs, [p.probs for p in live], atol=1e-5)


def test_flips_and_waits_are_counted_by_track():
    labels, index = np.array([0, 0, 0, 1, 1, 1, 1, 1]), np.array([0, 2, 0, 0, 0, 1, 2, 1])
    assert steadiness(index, labels, np.split(np.arange(8), [3, 6])) == (4, 2.0, 1 / 3)


def test_a_guarantee_is_claimed_only_when_fitted_for_streams(tmp_path, caplog):
    bundle, tracks = edgetta.Bundle(make_bundle(tmp_path)), make_tracks(300, length=4)
    bundle.calibrate(tracks, target_accuracy=0.8, name="single frames")
    fitted = bundle.calibrate(tracks, target_accuracy=0.8, stream=True).policy.stream
    assert fitted.temperature and fitted.accept_above is not None
    caplog.clear()
    bundle.load("cpu").stream()
    assert "not certified" not in caplog.text
    stills, frames = bundle.load("cpu", policy="single frames"), tracks["images"][:40]
    for stream in stills.stream(), stills.stream():
        assert_same(list(map(stream.predict, frames)), list(map(stills.predict, frames)))
    assert caplog.text.count("not certified") == 1
    result = bundle.bench(make_tracks(100, seed=1), stream=True).to_dict()
    single, _, average, interval, stream = result["with_ids"]
    assert stream["accepted_top1"] > 0.8 and stream["flips"] < single["flips"]
    assert interval["passes"] == pytest.approx(min(1, stream["passes"]), abs=0.1)
    assert 0 < interval["ms"]["mean"] <= average["ms"]["mean"] == single["ms"]["mean"]


@pytest.mark.parametrize("command", ["calibrate", "bench"])
def test_images_without_groups_are_not_tracks(bundle, command):
    with pytest.raises(edgetta.EdgettaError, match="needs tracks"):
        getattr(bundle, command)(make_images(200), stream=True)


def shaking_parts(count, seed, length=6):
    """Brushed metal that shakes by a pixel, so that the next part looks like more of the same."""
    random, grain = np.random.default_rng(seed), np.random.default_rng(9).normal(0, 15, (64, 64, 1))
    kinds, frames = random.integers(0, 2, count), []
    for is_defect in kinds:
        red = random.normal(115, 20) if is_defect else abs(random.normal(0, 15))
        for _ in range(length):
            part = (make_part(random, red) + grain).clip(0, 255).astype(np.uint8)
            frames.append(np.roll(part, random.integers(-1, 2, 2), (0, 1)))
    names = np.array(["ok", "defect"])[kinds.repeat(length)]
    return np.stack(frames), names, np.arange(count).repeat(length)


def test_a_target_for_streams_holds_with_no_ids(tmp_path):
    bundle = edgetta.Bundle(make_spot_bundle(tmp_path))
    bundle.calibrate(shaking_parts(300, 0), policy="temperature", stream=True, target_accuracy=0.95)
    frames, names, _ = shaking_parts(150, 1)
    answers = zip(map(bundle.load("cpu").stream().predict, frames), names, strict=True)
    right = [answer.label == name for answer, name in answers if answer.accepted]
    assert len(right) > 450 and np.mean(right) >= 0.95


def test_an_untracked_box_is_judged_as_a_still(tmp_path):
    bundle = edgetta.Bundle(make_bundle(tmp_path))
    tracks = make_tracks(300, length=4)
    policy = bundle.calibrate(tracks, policy="temperature", target_accuracy=0.8, stream=True).policy
    classifier, frames = bundle.load("cpu"), make_images(300, seed=3)[0]
    stream, stills = classifier.stream(), list(map(classifier.predict, frames))
    low, high = sorted([policy.accept_above, policy.stream.accept_above])
    assert any(low <= still.confidence < high for still in stills)
    for frame, still in zip(frames, stills, strict=True):
        assert stream.predict_batch(frame, rois=boxes([0]), ids=[-1])[0].reason == still.reason


def test_a_dark_scene_that_goes_blank_has_changed():
    dark = (CLEAR[0] // 32).astype(np.uint8)
    before, after = (
        sample(Regions([describe_array(each)])) for each in (dark, np.full_like(dark, dark.mean()))
    )
    assert measure_change(before, after).is_over(np.inf).all()
    assert not measure_change(after, after).is_over(0).any()


def test_the_boxes_of_one_picture_are_not_a_track(bundle, tmp_path):
    Image.fromarray(ROW).save(tmp_path / "row.png")
    rows = [f"row.png,class{at},1,{','.join(map(str, box))}" for at, box in enumerate(CORNERS)]
    (tmp_path / "set.csv").write_text("\n".join(["path,label,group,x1,y1,x2,y2", *rows]))
    with pytest.raises(edgetta.EdgettaError, match="needs tracks"):
        bundle.bench(tmp_path / "set.csv", stream=True)


def test_a_still_background_does_not_hide_that_the_object_is_another():
    objects = CLEAR.repeat(3, 1).repeat(3, 2)
    scenes = np.zeros((len(objects), 64, 64, 3), np.uint8)
    scenes[:, :, 32:] = 255
    scenes[:, 8:56, 8:56] = objects

    def amount(frames):
        samples = sample(Regions([describe_array(frame) for frame in frames]))
        return np.median(measure_change(samples[:-1], samples[1:]).amount)

    assert amount(scenes) > 0.8 * amount(objects)
    barred = objects.copy()
    barred[:, :, :16] = 0  # a third, which ends inside a cell
    assert amount(barred) > 0.9 * amount(objects)


@pytest.mark.parametrize("frames_of_each", [1, 4])
def test_each_new_object_gets_the_label_of_a_still(bundle, frames_of_each):
    """They share most of their looks, so none of them is a cut."""
    looks = 6 * templates(4, 16) + 5 * templates(1, 16, seed=9)
    frames = np.tile(128 + looks, (5, 1, 1, 1)).repeat(frames_of_each, 0).astype(np.uint8)
    with bundle.load() as classifier:
        labels, stream = [p.label for p in classifier.predict_batch(frames)], classifier.stream()
        assert [stream.predict(frame).label for frame in frames] == labels
    assert len(set(labels)) > 2
