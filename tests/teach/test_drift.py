import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import edgetta
from edgetta.bundle.read import open_bundle
from edgetta.bundle.write import add_file, amend, to_npz
from edgetta.calibrate.usual.pictures import fit_qualities
from edgetta.imaging.change import SKETCH
from edgetta.policy.checks import QUALITY_FLOOR
from edgetta.policy.correction import Correction
from edgetta.policy.drift.reference import (
    DriftReference,
    leads,
    likeliest_cameras,
    quality_excess,
    quality_gaps,
)
from edgetta.policy.drift.sightings import RecentObjects
from edgetta.replay.examples import Examples
from tests.support import (
    make_bundle,
    make_bundle_with_features,
    make_graph,
    make_images,
    named,
    new_camera,
    templates,
)

CLEAN, LABELS = make_images(600, seed=5)
CHANGED = new_camera(200, seed=6)[0]


def scores(classifier, frames):
    return [classifier.predict(frame) and classifier.stats().drift for frame in frames]


def reference_of(bundle):
    stored = open_bundle(bundle.path)
    return stored.arrays(stored.manifest.policies["default"].drift)


def test_the_alarm_is_logged_once_as_it_begins_and_once_as_it_ends(original, caplog):
    with original.load() as classifier:
        caplog.clear()
        assert max(scores(classifier, CLEAN)) < 1 and not caplog.messages
        answers = classifier.predict_batch(CHANGED)
        assert classifier.stats().drifted and all(p.accepted for p in answers)
        classifier.predict_batch(CLEAN[:200])
        assert not classifier.stats().drifted
    assert [text[:13] for text in caplog.messages] == ["Drift: these ", "The drift has"]


def test_neither_another_mix_nor_one_odd_object_is_drift(original):
    random = np.random.default_rng(0)
    odd = np.kron(random.uniform(40, 215, (4, 4, 3)), np.ones((4, 4, 1)))
    seen = (odd + random.normal(0, 8, (500, 16, 16, 3))).astype(np.uint8)
    with original.load() as classifier:
        assert max(scores(classifier, [*CLEAN[LABELS == 2], *seen, *CLEAN[:50]])) < 1


def test_a_policy_with_a_target_accepts_nothing_after_drift(bundle):
    bundle.calibrate(named(*make_images(600)), target_accuracy=0.7)
    with bundle.load() as classifier:
        assert np.mean([p.accepted for p in classifier.predict_batch(CLEAN[:100])]) > 0.8
        stream = classifier.stream()
        assert {stream.predict(frame).reason for frame in CHANGED}  # it sounds in a stream too
        boxes = classifier.predict_batch(CHANGED[0], rois=[(0, 0, 16, 16)], box_format="xywh")
        assert boxes[0].reason == stream.predict(CHANGED[1]).reason == "drift"
        assert classifier.stats().reasons["drift"] > 50


def test_a_taught_camera_is_no_longer_drift_and_nor_is_the_old_one(bundle, lesson):
    bundle.teach(lesson)
    with bundle.load() as classifier:
        assert max(scores(classifier, [*CHANGED, *CLEAN[:300]])) < 1


def test_stats_count_labels_and_confidence(original):
    with original.load() as classifier:
        answers, stats = classifier.predict_batch(CLEAN[:40]), classifier.stats()
        features = classifier.features(CLEAN[0])
    assert stats.labels["class1"] == sum(p.label == "class1" for p in answers)
    assert np.isclose(stats.mean_confidence, np.mean([p.confidence for p in answers]))
    assert stats.version == original.info().to_dict()["version"] > 1
    assert features.shape == (48,) and features.dtype == np.float32 and features.std() > 0
    with original.load(policy="single") as classifier:
        assert classifier.stats().drift is None


def test_fog_that_makes_all_objects_alike_to_the_model_is_drift(original):
    with original.load() as classifier:
        classifier.predict_batch(CLEAN[:200])
        cells = CLEAN[200:350].reshape(-1, 4, 4, 4, 4, 3).astype(float)
        detail = (cells - cells.mean(axis=(2, 4), keepdims=True)).reshape(-1, 16, 16, 3)
        classifier.predict_batch((200 + 0.5 * detail).clip(0, 255).astype(np.uint8))
        assert classifier.stats().drifted


def test_a_lesson_of_one_class_does_not_vouch_for_its_camera(bundle):
    bundle.calibrate(named(*make_images(900)), target_accuracy=0.8, budget=1)
    images, labels = new_camera(800, seed=1)
    said = str(bundle.teach(named(images[labels == 1], labels[labels == 1])))
    assert "no longer claims" in said and "alarm will still sound" in said
    with bundle.load() as classifier:
        assert classifier.predict_batch(CHANGED)[-1].reason == "drift"
    assert "alarm" not in str(bundle.teach(named(images, labels)))
    with bundle.load() as classifier:
        assert max(scores(classifier, CHANGED)) < 1


def test_a_miss_rate_that_is_no_longer_claimed_still_stops_at_drift(bundle):
    bundle.calibrate(named(*make_images(300)), max_miss={"class1": 0.2})
    bundle.teach(named(*make_images(20, seed=2)))
    with bundle.load() as classifier:
        assert classifier.predict_batch(CHANGED)[-1].reason == "drift"


@pytest.mark.parametrize("classes", [2, 4])
def test_a_model_with_no_features_has_an_alarm_on_its_logits(tmp_path, classes):
    bundle = edgetta.Bundle(make_bundle(tmp_path / "bundle", classes))
    bundle.calibrate(named(*make_images(400, classes)), target_accuracy=0.7, budget=1)
    clean = make_images(800, classes, seed=5)[0]
    with bundle.load() as classifier:
        assert max(scores(classifier, clean)) < 1
        glaring = (3.0 * clean[:200] - 256).clip(0, 255).astype(np.uint8)
        assert classifier.predict_batch(glaring)[-1].reason == "drift"


def test_dim_light_is_drift_even_if_the_logits_do_not_show_it(tmp_path):
    """The model scales each frame to the same contrast before it looks."""
    model = onnx.load_from_string(make_graph(2, scale=400))
    model.graph.node[1].input[0] = "scaled"
    model.graph.node.insert(1, onnx.helper.make_node("LpNormalization", ["flat"], ["scaled"]))
    bundle = edgetta.Bundle(make_bundle(tmp_path / "bundle", 2, graph=model.SerializeToString()))
    bundle.calibrate(named(*make_images(400, 2)), target_accuracy=0.7, budget=1)
    dull = (128 + 0.4 * (make_images(200, 2, seed=5)[0] - 128.0)).astype(np.uint8)
    with bundle.load() as classifier:
        assert classifier.predict_batch(dull)[-1].reason == "drift"


@pytest.mark.parametrize("of_each", [1, 2])
def test_no_promise_is_made_without_an_alarm_that_would_hear(tmp_path, of_each):
    bundle = edgetta.Bundle(make_bundle(tmp_path / "bundle", 80))
    labels = np.arange(80 * of_each) % 80
    noise = np.random.default_rng(0).normal(0, 20, (len(labels), 16, 16, 3))
    few = {"images": pixels(128 + 30 * templates(80, 16)[labels] + noise), "labels": labels}
    few["groups"] = np.arange(len(labels))
    with pytest.raises(edgetta.EdgettaError, match="too few for a drift alarm"):
        bundle.calibrate(few, target_accuracy=0.5, policy="temperature")
    assert not bundle.policies


@pytest.mark.parametrize("way", ["boxes", "streams", "crops"])
def test_a_few_odd_objects_that_take_turns_are_not_drift(original, way):
    random = np.random.default_rng(0)
    coarse = random.normal(0, 55, (4, 4, 4, 3)) + random.normal(0, 14, (60, 4, 4, 4, 3))
    seen = np.kron(128 + coarse, np.ones((4, 4, 1))).clip(0, 255).astype(np.uint8)
    rois = [(16 * at, 0, 16, 16) for at in range(4)]
    with original.load() as classifier:
        scores(classifier, CLEAN[:100])
        streams = [classifier.stream(max_reuse=0) for _ in rois if way == "streams"]
        for objects in seen:
            if way == "boxes":
                classifier.predict_batch(np.hstack(objects), rois=rois, box_format="xywh")
            elif way == "crops":
                scores(classifier, objects)
            else:
                for stream, frame in zip(streams, objects, strict=True):
                    stream.predict(frame)
            assert not classifier.stats().drifted


def pixels(values):
    return values.clip(0, 255).astype(np.uint8)


def test_an_odd_object_that_keeps_moving_is_not_drift(original):
    random = np.random.default_rng(0)
    look, *ways = np.kron(random.normal(0, 45, (4, 4, 4, 3)), np.ones((4, 4, 1)))
    poses = np.sin(np.outer(np.arange(3000), [0.31, 0.43, 0.53]))
    seen = pixels(128 + look + 0.45 * np.tensordot(poses, ways, 1))
    with original.load(max_passes=1) as classifier:
        for frames in np.split(seen, 60):
            classifier.predict_batch(frames)
            assert not classifier.stats().drifted


@pytest.mark.parametrize("frames_of_each", [1, 6])
def test_new_light_on_parts_that_look_alike_is_drift(tmp_path, frames_of_each):
    random, labels = np.random.default_rng(0), np.arange(400) % 2
    marks = np.kron(random.normal(0, 4, (400, 4, 4, 3)), np.ones((4, 4, 1)))
    parts = 128 + 30 * templates(2, 16)[labels] + marks
    bundle = edgetta.Bundle(make_bundle_with_features(tmp_path / "bundle", 2))
    old = {"images": pixels(parts[:200]), "labels": labels[:200], "groups": np.arange(200)}
    bundle.calibrate(old, policy="temperature")
    one_kind = parts[200::2].repeat(frames_of_each, axis=0)
    with bundle.load() as classifier:
        assert max(scores(classifier, pixels(one_kind))) < 1
        classifier.predict_batch(pixels(one_kind + 12 * templates(1, 16, seed=9)))
        assert classifier.stats().drifted


def test_a_smaller_lead_is_drift_even_if_the_features_do_not_show_it(original):
    """Features have unit length, so they miss a loss of contrast. The logits do not."""
    with original.load() as classifier:
        classifier.predict_batch(pixels(127.5 + 0.4 * (CLEAN[:200] - 127.5)))
        assert classifier.stats().drifted


@pytest.fixture(scope="module")
def colour_blind(tmp_path_factory):
    """It has no features, and sees only the mean of the three channels."""
    model = onnx.load_from_string(make_graph(2))
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0]).reshape(3, -1, 2)
    grey = np.tile(2 * weights.mean(axis=0), (3, 1))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(grey, "weights"))
    folder = tmp_path_factory.mktemp("grey") / "bundle"
    bundle = edgetta.Bundle(make_bundle(folder, 2, graph=model.SerializeToString()))
    bundle.calibrate(named(*make_images(400, 2)), target_accuracy=0.6, budget=1)
    return bundle


@pytest.mark.parametrize("color", ["rgb", "bgr"])
def test_a_change_of_colour_is_drift_even_if_the_logits_do_not_show_it(colour_blind, color):
    clean = make_images(300, 2, seed=5)[0][..., :: 1 if color == "rgb" else -1]
    with colour_blind.load() as classifier:
        assert "drift" not in {p.reason for p in classifier.predict_batch(clean, color)}
        tinted = pixels(clean[:150] + np.array([15, 0, -15]))
        assert classifier.predict_batch(tinted, color)[-1].reason == "drift"


def test_a_reference_with_no_leads_and_no_colours_still_watches(tmp_path):
    bundle = edgetta.Bundle(make_bundle(tmp_path / "bundle"))
    bundle.calibrate(named(*make_images(400)), policy="temperature")
    stored, contents = open_bundle(bundle.path), {}
    fitted = stored.manifest.policies["default"]
    arrays = stored.arrays(fitted.drift)
    arrays = {name: arrays[name] for name in DriftReference._fields[:7]}
    arrays |= {name: arrays[name][:, :7] for name in ("means", "basis")}
    fitted = replace(fitted, drift=add_file(contents, "drift-{}.npz", to_npz(arrays)))
    amend(stored, lambda manifest: replace(manifest, policies={"default": fitted}), contents)
    with bundle.load() as classifier:
        assert max(scores(classifier, CLEAN[:200])) < 1
        classifier.predict_batch(pixels(3.0 * CLEAN[:200] - 256))
        assert classifier.stats().drifted


def tray(classifier, objects):
    """One frame with a box for each object, and some sensor noise."""
    frame = np.hstack(objects)
    frame = pixels(
        frame + np.random.default_rng(classifier.stats().frames).normal(0, 1, frame.shape)
    )
    rois = [(16 * at, 0, 16, 16) for at in range(len(objects))]
    classifier.predict_batch(frame, rois=rois, box_format="xywh")
    return classifier.stats().drifted


@pytest.mark.parametrize("steps", [1, 20])
def test_the_alarm_begins_and_ends_on_objects_that_stay_in_view(original, steps):
    clean = CLEAN[:40].astype(float)
    shares = np.minimum(1, np.arange(1, 80) / steps)
    with original.load(max_passes=1) as classifier:
        assert not any(tray(classifier, clean) for _ in range(40))
        dull = [tray(classifier, clean + 0.7 * share * (127.5 - clean)) for share in shares]
        again = [tray(classifier, clean + 0.7 * (1 - share) * (127.5 - clean)) for share in shares]
    assert dull[-1] and dull == sorted(dull)
    assert not again[-1] and again == sorted(again, reverse=True)


def test_usual_objects_that_stay_in_view_end_the_alarm(original):
    with original.load(max_passes=1) as classifier:
        classifier.predict_batch(CHANGED)
        drifted = [tray(classifier, CLEAN[:20]) for _ in range(40)]
        assert drifted[0] and not drifted[-1]
        assert not tray(classifier, CLEAN[:21])


def test_a_few_odd_objects_that_are_hard_to_follow_are_not_drift(original):
    """Three quarters of the window's places go to them, but only a sixth of the frames."""
    odd = np.split(new_camera(600, seed=6)[0], 200)
    with original.load(max_passes=1) as classifier:
        for clean, three in zip(CLEAN[:100], odd, strict=False):
            classifier.predict_batch([*[clean] * 16, *three])
            assert not classifier.stats().drifted


def test_a_new_class_leaves_what_is_usual_for_the_others(bundle):
    """Its photos are so varied that few are recognised, so they are odd for the labels they get."""
    before = reference_of(bundle)
    varied = np.kron(np.random.default_rng(0).normal(0, 40, (5, 4, 4, 3)), np.ones((4, 4, 1)))
    photos = [*pixels(128 + 5 * templates(1, 16, seed=9) + varied), *CLEAN[:4]]
    bundle.teach((photos, ["new"] * 5 + [f"class{at}" for at in LABELS[:4]]), add=["new"])
    assert np.mean(reference_of(bundle)["usual"][:4] - before["usual"]) < before["spread"]


def test_a_taught_camera_excuses_only_frames_that_look_like_its_own(bundle):
    def hazy(images):
        return pixels(127.5 + 0.4 * (images - 127.5) + 12 * templates(1, 16, seed=9))

    images, labels = make_images(80, seed=2)
    bundle.teach(named(hazy(images), labels))
    with bundle.load() as classifier:
        assert max(scores(classifier, [*hazy(CLEAN[:200]), *CLEAN[200:400]])) < 1
        classifier.predict_batch(pixels(127.5 + 0.4 * (CLEAN[400:] - 127.5)))
        assert classifier.stats().drifted


def test_a_lesson_of_the_hardest_frames_does_not_deafen_the_alarm(bundle):
    images, labels = make_images(1200, seed=2)
    with bundle.load(max_passes=1) as classifier:
        answers = classifier.predict_batch(images)
    order = np.argsort([p.confidence for p in answers])
    order = order[np.array([p.index for p in answers])[order] == labels[order]]
    hardest = np.concatenate([order[labels[order] == label][:5] for label in range(4)])
    bundle.teach(named(images[hardest], labels[hardest]))
    assert len(reference_of(bundle)["cameras"]) == 1
    with bundle.load() as classifier:
        assert max(scores(classifier, CLEAN[:300])) < 1
        classifier.predict_batch(pixels(127.5 + 0.3 * (CLEAN[300:] - 127.5)))
        assert classifier.stats().drifted


def test_a_taught_camera_is_told_from_classes_that_stay_as_they_were(bundle, lesson):
    before = reference_of(bundle)
    bundle.teach(lesson)
    after = reference_of(bundle)
    assert len(after["cameras"]) == 2
    np.testing.assert_allclose(after["means"], before["means"], atol=1e-3)


def test_a_run_of_the_class_that_a_taught_camera_changes_most_is_not_drift(bundle):
    def seen(images, labels):
        strength = np.where(labels == 0, 22, 12)[:, None, None, None]
        return pixels(images + strength * templates(1, 16, seed=9))

    images, labels = make_images(20, seed=2)
    bundle.teach(named(seen(images, labels), labels))
    with bundle.load() as classifier:
        assert max(scores(classifier, seen(CLEAN, LABELS)[np.argsort(LABELS)])) < 1


def faintly(images, seed):
    """The same mark on each, too faint for its distance from its class to show."""
    return pixels(images + 8 * templates(1, 16, seed=seed))


def test_a_faint_change_that_all_classes_share_is_drift_even_in_thirty_boxes(original):
    with original.load(max_passes=1) as classifier:
        assert not any(tray(classifier, CLEAN[:30]) for _ in range(20))
        assert [tray(classifier, faintly(CLEAN[:30], 9)) for _ in range(30)][-1]


def test_a_lesson_excuses_its_own_faint_change_and_no_other(bundle):
    images, labels = make_images(80, seed=2)
    bundle.teach(named(faintly(images, 9), labels))
    with bundle.load(max_passes=1) as classifier:
        assert max(scores(classifier, faintly(CLEAN[:200], 9))) < 0.6
        classifier.predict_batch(faintly(CLEAN[200:400], 11))
        assert classifier.stats().drifted


def test_a_loss_of_sharpness_is_drift_even_if_the_model_cannot_see_it(original):
    """Its features are the means of cells, which stay as they were."""
    cells = CLEAN[:100].reshape(-1, 4, 4, 4, 4, 3).mean(axis=(2, 4))
    with original.load(max_passes=1) as classifier:
        classifier.predict_batch(pixels(np.kron(cells, np.ones((4, 4, 1))).round()))
        assert classifier.stats().drifted


def test_calibrating_again_says_that_a_taught_camera_is_no_longer_usual(bundle, lesson, caplog):
    bundle.teach(lesson)
    bundle.calibrate(named(*make_images(200)), policy="temperature")
    assert "give it a policy of its own" in caplog.text


def test_an_empty_belt_between_the_objects_does_not_hide_their_change(bundle):
    belt = np.random.default_rng(0).normal(70, 2, (520, 16, 16, 3)).astype(np.uint8)
    bundle.teach((belt[500:], ["empty"] * 20), add="empty")
    turns = np.concatenate([faintly(CLEAN[:50, None], 9), belt[:500].reshape(50, 10, 16, 16, 3)], 1)
    with bundle.load(max_passes=1) as classifier:
        for frames in turns:
            classifier.predict_batch(frames)
        assert classifier.stats().drifted


def test_a_lesson_of_old_and_new_light_makes_both_usual():
    random, labels = np.random.default_rng(0), np.arange(260) % 4
    quality = np.exp(random.normal([3.7, 0, -9], 0.2, (260, 3)))
    quality[240:, 0] *= 0.3
    qualities, spread = fit_qualities(quality, labels, (np.arange(260) >= 200).astype(int), 4)
    excess = quality_excess(quality_gaps(labels, quality, qualities, spread))
    assert excess[:240].mean() < 0.3 and excess[240:].mean() < 0.3


@pytest.mark.parametrize("strength", [8, 12])
def test_a_change_to_one_camera_of_three_is_drift_until_it_ends(original, strength):
    frames = CLEAN[:300].copy()
    frames[::3] = pixels(frames[::3] + strength * templates(1, 16, seed=9))
    with original.load(max_passes=1) as classifier:
        classifier.predict_batch(frames)
        assert classifier.stats().drifted
        classifier.predict_batch(CLEAN[300:500])
        assert not classifier.stats().drifted


def test_the_alarm_stays_on_through_a_lull_in_a_faint_change(original, caplog):
    frames, at = CLEAN.copy(), np.arange(len(CLEAN))
    changed = (at % 3 == 0) & ((at < 340) | (at >= 400))
    frames[changed] = pixels(frames[changed] + 7 * templates(1, 16, seed=9))
    with original.load(max_passes=1) as classifier:
        caplog.clear()
        scores(classifier, frames)
    assert [text[:6] for text in caplog.messages] == ["Drift:"]


def test_a_lesson_that_is_mostly_from_before_the_change_ends_the_alarm(bundle):
    images, labels = make_images(120, seed=2)
    images[:20] = faintly(images[:20], 9)
    bundle.teach(named(images, labels))
    with bundle.load(max_passes=1) as classifier:
        assert max(scores(classifier, [*faintly(CLEAN[:200], 9), *CLEAN[200:400]])) < 1


def test_an_object_that_is_waved_fast_fills_few_places():
    """Its own earlier places lie all along its way. As rivals for its steps, they would make 96."""
    objects = RecentObjects(np.zeros((0, 3)))
    for point in np.sin(np.outer(0.33 * np.arange(600), [0.7, 1, 1.23])):
        objects.add(point, 10.0, 0.08, np.zeros(SKETCH, np.float32))
    assert objects.count < 30


def test_fog_that_makes_all_one_class_is_drift_with_three_images_of_each(tmp_path):
    bundle = edgetta.Bundle(make_bundle_with_features(tmp_path / "bundle", 10))
    bundle.calibrate(named(*make_images(30, 10)), policy="temperature")
    images, labels = make_images(1500, 10, seed=5)
    with bundle.load() as classifier:
        assert max(scores(classifier, images[labels == 0])) < 1
        classifier.predict_batch(pixels(127.5 + 0.3 * (images[labels == 0] - 127.5)))
        assert classifier.stats().drifted


def test_a_small_loss_of_lead_is_drift_once_it_has_lasted(original):
    with original.load(max_passes=1) as classifier:
        found = scores(classifier, pixels(127.5 + 0.88 * (make_images(600, seed=7)[0] - 127.5)))
        assert max(found[:250]) < 1 and classifier.stats().drifted


def test_a_taught_camera_excuses_less_in_a_picture_that_is_clearly_not_its_own():
    """The lesson was blurred, and lay at 1 on the only feature. The first frame is blurred too."""
    cameras, qualities = np.array([[0, 0], [1, -0.5]]), np.array([[[3.7, 0]], [[3.7, -1]]])
    quality = np.exp([[3.7, -1, 0], [3.7, 0, 0], [3.7, 0, 0]]) - QUALITY_FLOOR
    pictures = quality_gaps(np.zeros(3, int), quality, qualities, np.full(2, 0.2))
    assert likeliest_cameras(np.array([[0.7], [0.7], [1.1]]), cameras, pictures).tolist() == [
        1,
        0,
        1,
    ]


def test_a_small_lesson_leaves_the_alarm_as_keen_for_an_unrelated_change(bundle, lesson, original):
    frames = pixels(CLEAN[:300] + 5 * templates(1, 16, seed=11))
    bundle.teach(lesson)
    with bundle.load(max_passes=1) as taught, original.load(max_passes=1) as untaught:
        after, before = (np.mean(scores(each, frames)[100:]) for each in (taught, untaught))
    assert after > 0.8 * before > 1


def test_the_alarm_expects_the_leads_of_the_fit_that_is_saved(bundle, washers):
    """With just four photos of the others, the held-out fits guess a camera, and this one not."""
    images, labels = make_images(4, seed=21)
    photos = np.concatenate([washers[0][0], images])
    bundle.teach((photos, [*washers[0][1], *named(images, labels)[1]]), add="washer")
    stored = open_bundle(bundle.path)
    examples = Examples.from_stored(stored.arrays(stored.manifest.policies["default"].examples))
    seen, reference = next(iter(examples.looks.values())), reference_of(bundle)
    correction = Correction(**stored.arrays(stored.manifest.main.correction))
    logits = correction.apply(seen.logits, seen.features.astype(np.float32))
    lag = np.mean(reference["usual_lead"][logits.argmax(axis=1)] - leads(logits))
    assert abs(lag) < 0.05 * reference["lead_spread"]
