import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import edgetta
from edgetta.bundle.read import open_bundle
from edgetta.data.sets import open_set
from edgetta.imaging.boxes import Regions
from edgetta.imaging.frames import describe_array
from edgetta.imaging.sketch import change, sample, sketch
from edgetta.replay.bank import Bank
from edgetta.replay.tracks import TrackReplay, steadiness
from edgetta.runtime.models import LoadedModels
from tests.support import (
    make_bundle,
    make_bundle_with_features,
    make_images,
    make_tracks,
    templates,
)

CLEAR = (128 + 70 * templates(4, 16)).clip(0, 255).astype(np.uint8)
ROW, ROIS = np.hstack(CLEAR), [(16 * at, 0, 16, 16) for at in range(4)]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return edgetta.Bundle(make_bundle(tmp_path_factory.mktemp("stream")))


@pytest.fixture
def classifier(bundle):
    with bundle.load("cpu", policy="ten-shift") as classifier:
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
    stream.predict_batch(ROW, rois=ROIS, ids=[0, "b", (1, 2), None])
    answers = stream.predict_batch(ROW, rois=ROIS, ids=["b", np.int64(0), (1, 2), None])
    assert [(p.index, p.passes) for p in answers] == [(0, 1), (1, 1), (2, 0), (3, 1)]
    assert stream.predict_batch(ROW, rois=[], ids=[]) == []


def test_a_small_part_of_a_still_scene_is_followed(tmp_path):
    scenes = [np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8) for _ in range(2)]
    scenes[0][24:40, 24:40], scenes[1][24:40, 24:40] = CLEAR[:2]
    assert change(*(sketch(sample(Regions([describe_array(x)]))) for x in scenes)) < 0.2
    with edgetta.load(make_bundle(tmp_path, crop_pct=0.25), "cpu") as centred:
        stream = centred.stream(max_reuse=3)
        answers = [stream.predict(scenes[at >= 9]) for at in range(20)]
    assert [p.index for p in answers[:10]] == [0] * 10
    assert {p.index for p in answers[9 + 3 + 1 :]} == {1}


def test_with_no_time_known_tracks_keep_their_answers(classifier):
    stream = classifier.stream(max_reuse=0)
    stream.predict_batch(ROW, rois=ROIS[:1], ids=[0])
    old, new = stream.predict_batch(ROW, rois=ROIS[:2], ids=[0, 1], deadline_ms=0)
    assert (old.stop, old.age, old.late, new.passes) == ("deadline", 1, True, 1)
    rois = [(0, 0, 0, 0), *ROIS[1:3]]
    empty, old, new = stream.predict_batch(ROW, rois=rois, ids=[0, 1, 2], deadline_ms=0, skip=True)
    assert (empty, old.index, new) == (None, 1, None)
    assert stream.predict(CLEAR[0], deadline_ms=10_000).passes == 1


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
        classifier.stream().predict_batch(ROW, rois=ROIS[:2], ids=ids)


@pytest.mark.parametrize("max_reuse", [-1, 1.5, None])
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
        made = replay.run(models.policy("ten-shift")[0], replay.tracks, with_ids=False)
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
    assert "not guaranteed" not in caplog.text
    bundle.load("cpu", policy="single frames").stream()
    assert "not guaranteed" in caplog.text
    result = bundle.bench(make_tracks(100, seed=1), stream=True).to_dict()
    single, _, average, interval, stream = result["with_ids"]
    assert stream["accepted_top1"] > 0.8 and stream["flips"] < single["flips"]
    assert interval["passes"] == pytest.approx(stream["passes"], abs=0.1)
    assert 0 < interval["ms"]["mean"] < average["ms"]["mean"] == single["ms"]["mean"]


@pytest.mark.parametrize("command", ["calibrate", "bench"])
def test_images_without_groups_are_not_tracks(bundle, command):
    with pytest.raises(edgetta.EdgettaError, match="needs tracks"):
        getattr(bundle, command)(make_images(200), stream=True)
