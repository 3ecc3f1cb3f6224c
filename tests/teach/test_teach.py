import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import edgetta
from edgetta import EdgettaError
from edgetta.bundle.read import open_bundle
from edgetta.bundle.write import update
from tests.support import (
    accuracy,
    make_bundle,
    make_bundle_with_features,
    make_images,
    named,
    new_camera,
    run_cli,
    taught_pair,
)

OLD, NEW = make_images(600, seed=5), new_camera(600, seed=6)


def manifest(bundle):
    return open_bundle(bundle).manifest


def test_five_images_a_class_teach_a_new_camera_and_the_old_one_is_kept(bundle, original, lesson):
    found = bundle.teach(lesson)
    with original.load() as before, bundle.load() as after:
        assert accuracy(after, *NEW) > accuracy(before, *NEW) + 0.1
        assert accuracy(after, *OLD) > accuracy(before, *OLD) - 0.015
        passes = np.mean([p.passes for p in after.predict_batch(OLD[0])])
        stream = after.stream(0)
        assert stream.predict(NEW[0][0]).index == after.predict(NEW[0][0]).index
        boxed = after.predict(np.pad(NEW[0][0], [(4, 4), (4, 4), (0, 0)]), roi=(4, 4, 16, 16))
        assert boxed.index == after.predict(NEW[0][0], fit="squash").index
    assert passes < 1.6
    assert found.new.after > found.new.before and (found.new.images, found.old.images) == (20, 400)
    assert "before" in str(found) and found.to_dict()["version"] == manifest(bundle).version


def test_a_lesson_of_two_classes_helps_the_others_too(bundle, original):
    images, labels = new_camera(20, seed=1)
    bundle.teach(named(images[labels > 1], labels[labels > 1]))
    others = NEW[0][NEW[1] < 2], NEW[1][NEW[1] < 2]
    with original.load() as before, bundle.load() as after:
        assert accuracy(after, *others) > accuracy(before, *others)


def test_an_added_class_goes_last_and_outlives_the_next_lesson(bundle, original, lesson, washers):
    few, others = washers
    assert bundle.teach(few, add="washer").added == ("washer",)
    for _ in range(2):
        assert bundle.labels == (*original.labels, "washer")
        with original.load() as before, bundle.load() as after:
            assert accuracy(after, others, 4) > 0.8
            assert accuracy(after, *OLD) > accuracy(before, *OLD) - 0.03
        if not manifest(bundle).version > manifest(original).version + 1:
            bundle.teach(lesson, add=["washer"])


def test_a_taught_bundle_can_be_calibrated_and_then_taught_again(bundle, lesson, washers):
    bundle.teach(washers[0], add=["washer"])
    images, labels = make_images(300, classes=5, seed=8)
    bundle.calibrate((images, np.array(bundle.labels)[labels]), reject_unknown=True)
    bundle.teach(lesson)
    with bundle.load() as classifier:
        assert accuracy(classifier, washers[1], 4) > 0.8 and accuracy(classifier, *NEW) > 0.75
        assert np.mean([p.accepted for p in classifier.predict_batch(NEW[0])]) > 0.8


def test_an_unknown_name_is_taken_for_a_typo(bundle, washers):
    with pytest.raises(EdgettaError, match=r"'washer'.*--add NAME"):
        bundle.teach(washers[0])
    with pytest.raises(EdgettaError, match="'wahser', and the data has 0"):
        bundle.teach(washers[0], add=["washer", "wahser"])


def test_a_lesson_with_wrong_labels_is_not_saved(bundle):
    images, labels = make_images(400, seed=2)
    before = manifest(bundle)
    with pytest.raises(EdgettaError, match="would do harm"):
        bundle.teach(named(images, np.choose(labels, [1, 0, 2, 3])))
    assert manifest(bundle) == before


def test_a_folder_may_grow_and_a_corrected_label_replaces_the_old_one(bundle):
    images, labels = new_camera(24, seed=1)
    bundle.teach(named(images[:20], [1, *labels[1:20]]))
    assert bundle.teach(named(images, labels)).new.images == 5
    kept = open_bundle(bundle).arrays(manifest(bundle).lessons)
    assert np.bincount(kept["labels"]).tolist() == [6] * 4
    with pytest.raises(EdgettaError, match="already"):
        bundle.teach(named(images, labels))
    with pytest.raises(EdgettaError, match="used to train the last layer"):
        bundle.calibrate(named(images, labels))


def test_a_target_is_claimed_only_if_the_images_certify_it_again(bundle, lesson):
    bundle.calibrate(named(*make_images(900)), target_accuracy=0.8, budget=1)
    assert "no longer claims" in str(bundle.teach(lesson))
    policy = manifest(bundle).policies["default"].policy
    assert policy.target_accuracy is None and policy.accept_above is not None
    bundle.undo()
    assert "certified again" in str(bundle.teach(named(*new_camera(600, seed=1))))
    assert manifest(bundle).policies["default"].policy.target_accuracy == 0.8
    with bundle.load() as classifier:
        answers = classifier.predict_batch(NEW[0])
    right = [p.index == label for p, label in zip(answers, NEW[1], strict=True) if p.accepted]
    assert len(right) > 300 and np.mean(right) >= 0.8


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "sa-tts-4-tiers"},
        {"policy": "ten-crop", "fit": "squash"},
        {"keep_label": True},
        {"cost": {"class1": 5}, "class_share": {"class1": 0.1}},
        {"max_miss": {"class1": 0.2}},
    ],
    ids=str,
)
def test_every_policy_is_fitted_again(bundle, lesson, washers, options):
    bundle.calibrate(named(*make_images(200, seed=4)), name="other", **options)
    with bundle.load(policy="other") as classifier:
        before = accuracy(classifier, *NEW)
    both = np.concatenate([lesson[0], washers[0][0]]), [*lesson[1], *washers[0][1]]
    bundle.teach(both, add="washer")
    with bundle.load(policy="other") as classifier:
        assert accuracy(classifier, *NEW) > before
    assert not manifest(bundle).policies["other"].policy.max_miss


def test_a_bundle_that_cannot_be_taught_says_what_to_run(tmp_path, lesson):
    released = Path(__file__).parents[1] / "bundle"
    for folder, command in [
        (make_bundle(tmp_path / "plain"), "edgetta export"),
        (make_bundle_with_features(tmp_path / "new"), "edgetta calibrate"),
        (shutil.copytree(released / "format-1/bundle", tmp_path / "1"), "edgetta export"),
        (
            shutil.copytree(released / "format-2/bundle", tmp_path / "2"),
            "edgetta (export|calibrate)",
        ),
    ]:
        with pytest.raises(EdgettaError, match=command):
            edgetta.Bundle(folder).teach(lesson, backend="cpu")


def test_hard_frames_are_sorted_into_folders_that_teach_takes(bundle, tmp_path, capsys):
    (frames := tmp_path / "frames").mkdir()
    for at, image in enumerate(NEW[0][:200]):
        Image.fromarray(image).save(frames / f"{at}.png")
    words = (
        "predict",
        "--engine",
        bundle.path,
        frames,
        "--hardest",
        60,
        "--sort-into",
        tmp_path / "few",
    )
    found = run_cli(capsys, *words)
    assert not found.code and "Drift" in found.err and "Copied 60 frames" in found.err
    for path in list((tmp_path / "few").glob("*/*.png")):
        path.rename(path.parents[1] / f"class{NEW[1][int(path.name.split('-')[0])]}" / path.name)
    corrected = sorted((tmp_path / "few").rglob("*"))
    assert "Copied 0 frames" in run_cli(capsys, *words).err
    assert sorted((tmp_path / "few").rglob("*")) == corrected
    assert not run_cli(capsys, "teach", "--engine", bundle.path, "--data", tmp_path / "few").code
    assert "Drift" not in run_cli(capsys, "predict", "--engine", bundle.path, frames).err
    assert not run_cli(capsys, "undo", "--engine", bundle.path).code
    assert manifest(bundle).lessons is None


@pytest.mark.parametrize("label", ["../up", "/etc", ".hidden", "..", "a:b*?"])
def test_any_label_gets_a_folder_inside_that_reads_back(tmp_path, label):
    from edgetta.data.sets import open_set
    from edgetta.data.sorting import SortedFolder

    SortedFolder(tmp_path / "few", [label, "b"], []).add_frame("0", NEW[0][0], label)
    assert [path.parents[1] for path in tmp_path.rglob("*.png")] == [tmp_path / "few"]
    assert open_set(tmp_path / "few").aligned(["b", label]).labels.tolist() == [1]


def test_both_models_of_a_pair_are_taught_and_keep_it_when_calibrated_again(tmp_path, washers):
    pair = taught_pair(tmp_path)
    for _ in range(2):
        for policy in "default", "single", "second-model":
            with pair.load(policy=policy) as classifier:
                assert (
                    accuracy(classifier, washers[1], 4) > 0.8 and accuracy(classifier, *NEW) > 0.7
                )
        images, labels = make_images(300, classes=5, seed=8)
        pair.calibrate(
            (images, np.array(pair.labels)[labels]), second=tmp_path / "second", name="other"
        )


def test_a_lesson_that_undoes_an_earlier_one_is_not_saved(bundle):
    images, labels = new_camera(400, seed=1)
    assert bundle.teach(named(images[:40], labels[:40])).earlier is None
    others = images[40:][labels[40:] == 2]
    with pytest.raises(EdgettaError, match="would do harm"):
        bundle.teach((others, ["class3"] * len(others)))
    assert "earlier lessons (40)" in str(bundle.teach((others, ["class2"] * len(others))))


def test_only_an_added_empty_class_may_be_blank(bundle, tmp_path):
    belt = np.random.default_rng(0).normal(70, 0.4, (6, 16, 16, 3)).astype(np.uint8)
    images, names = named(*make_images(8, seed=5))
    bundle.teach((np.concatenate([belt[:5], images]), [*["empty"] * 5, *names]), add="empty")
    with bundle.load() as classifier:
        flat = classifier.predict_batch([np.full_like(belt[0], grey) for grey in range(0, 256, 15)])
        assert classifier.predict(belt[5]).accepted
    assert {p.label for p in flat if p.accepted} == {"empty"} != {p.label for p in flat}


def test_a_group_that_is_taught_in_two_goes_counts_once(bundle):
    (images, names), clips = named(*new_camera(48, seed=1))[:2], np.arange(48) % 8
    bundle.teach((images[:24], names[:24], clips[:24]))
    bundle.teach((images, names, clips))
    groups = open_bundle(bundle).arrays(manifest(bundle).lessons)["groups"]
    assert np.unique(groups, return_counts=True)[1].tolist() == [6] * 8


def test_a_second_model_that_is_added_later_learns_from_the_next_lesson(bundle, lesson, tmp_path):
    bundle.teach(lesson)
    second = make_bundle_with_features(tmp_path / "second", seed=1)
    old = named(*make_images(300, seed=8))
    bundle.calibrate(old, second=second, policy="sa-tts-ensemble", budget=12)
    with bundle.load() as classifier:
        classifier.predict_batch(NEW[0])
        assert classifier.stats().drifted
    bundle.teach(named(*new_camera(20, seed=2)))
    for policy in "default", "second-model":
        with bundle.load(policy=policy) as classifier:
            assert accuracy(classifier, *NEW) > 0.75 and accuracy(classifier, *OLD) > 0.75


def test_a_second_model_with_new_settings_is_not_taken_for_the_taught_one(tmp_path):
    pair = taught_pair(tmp_path)
    shutil.rmtree(tmp_path / "second")
    second = make_bundle_with_features(tmp_path / "second", seed=1, std=(0.3,) * 3)
    images, labels = make_images(300, classes=5, seed=8)
    with pytest.raises(EdgettaError, match=r"lacks 'washer', which .* has from `teach --add`"):
        pair.calibrate((images, np.array(pair.labels)[labels]), second=second)


def test_boxes_are_learnt_as_they_are_run(tmp_path):
    """The model's own crop would keep only the middle third of each."""
    bundle = edgetta.Bundle(make_bundle_with_features(tmp_path / "bundle", crop_mode="center"))
    bundle.calibrate(named(*make_images(400)), budget=1)

    def side_by_side(images):
        corners = [(0, 16 * at, 48, 16 * at + 16) for at in range(len(images))]
        return np.vstack(images.repeat(3, axis=2)), corners

    def right():
        picture, corners = side_by_side(NEW[0][:300])
        with bundle.load() as classifier:
            answers = classifier.predict_batch(picture, rois=corners, box_format="xyxy")
        return np.mean([answer.index for answer in answers] == NEW[1][:300])

    images, labels = new_camera(20, seed=1)
    picture, corners = side_by_side(images)
    Image.fromarray(picture).save(tmp_path / "all.png")
    rows = [
        f"all.png,class{label},{at},{','.join(map(str, box))}"
        for at, (label, box) in enumerate(zip(labels, corners, strict=True))
    ]
    (tmp_path / "few.csv").write_text("\n".join(["path,label,group,x1,y1,x2,y2", *rows]))
    before = right()
    bundle.teach(tmp_path / "few.csv")
    assert right() > before + 0.1


@pytest.mark.parametrize("rare", [0, 1])
def test_a_new_class_is_as_likely_as_one_whose_share_was_not_given(bundle, washers, rare):
    bundle.calibrate(named(*make_images(400)), budget=1, class_share={f"class{rare}": 0.01})
    bundle.teach(washers[0], add="washer")
    priors = manifest(bundle).policies["default"].policy.priors
    assert priors[4] == priors[3] > 5 * priors[rare]


@pytest.mark.parametrize("flag", ["--sort-into", "--explain"])
def test_a_loop_of_links_is_no_folder_to_write_to(original, tmp_path, capsys, flag):
    Image.fromarray(NEW[0][0]).save(frame := tmp_path / "frame.png")
    (loop := tmp_path / "loop").symlink_to("loop")
    found = run_cli(capsys, "predict", "--engine", original.path, frame, "--hardest", 1, flag, loop)
    assert found.code and "Cannot write" in found.err


@pytest.mark.parametrize("flag", ["--sort-into", "--explain"])
def test_a_loop_of_links_is_an_image_that_cannot_be_read(original, tmp_path, capsys, flag):
    Image.fromarray(NEW[0][0]).save(frame := tmp_path / "frame.png")
    (loop := tmp_path / "loop.png").symlink_to("loop.png")
    options = "--hardest", 1, flag, tmp_path / "out"
    found = run_cli(capsys, "predict", "--engine", original.path, frame, loop, *options)
    assert found.code and "1 of 2 images could not be read" in found.err


def test_a_lesson_that_does_harm_twice_is_saved_from_a_third_and_gentler_fit(
    bundle, lesson, monkeypatch
):
    def size_of_correction():
        stored = open_bundle(bundle.path)
        return np.linalg.norm(stored.arrays(stored.manifest.main.correction)["weight"])

    bundle.teach(lesson)
    full, harms = size_of_correction(), iter(["some harm", "less harm", None])
    bundle.undo()
    monkeypatch.setattr("edgetta.teach.pipeline.find_harm", lambda *_: next(harms))
    taught = bundle.teach(lesson)
    assert taught.new.after > taught.new.before and 0 < size_of_correction() < full


@pytest.mark.parametrize("promise", [{"target_accuracy": 0.7}, {"max_miss": {"class1": 0.2}}])
def test_no_promise_is_certified_on_what_a_lesson_left_of_a_day(bundle, promise):
    images, labels = NEW
    bundle.teach(named(images[:40], labels[:40]))
    with pytest.raises(EdgettaError, match="40 of these 600 images were taught"):
        bundle.calibrate(named(images, labels), name="new", **promise)
    assert "new" not in bundle.policies


def test_a_lesson_is_picked_from_every_class_even_if_one_is_never_hard(original):
    with original.load() as classifier:
        answers = classifier.predict_batch(OLD[0])
        frames = OLD[0][[p.index > 0 or p.confidence > 0.99 for p in answers]]
        plain, in_turn = (
            np.bincount([p.index for _, p in classifier.hardest(frames, 12, every_class=every)])
            for every in (False, True)
        )
    assert plain[0] == 0 and in_turn.min() >= 2


def test_a_class_is_added_only_beside_enough_images_of_the_others(bundle, washers):
    bundle.calibrate(named(*make_images(32)), policy="temperature")
    with pytest.raises(EdgettaError, match=r"(?s)32 images of the other classes.*at least 8 more"):
        bundle.teach(washers[0], add="washer")
    more = named(*make_images(8, seed=4))
    both = tuple(np.concatenate(pair) for pair in zip(washers[0], more, strict=True))
    assert bundle.teach(both, add="washer").added == ("washer",)


def test_a_policy_that_runs_only_the_second_model_is_taught(bundle, original, washers, tmp_path):
    def priced(cost):
        return lambda m: replace(m, models={"main": replace(m.main, multiply_adds=cost)})

    second = update(make_bundle_with_features(tmp_path / "second"), priced(100), {}).path
    update(bundle.path, priced(1000), {})
    policy = bundle.calibrate(named(*make_images(300)), second=second, budget=0.5).policy
    assert set(policy.models) == {"second"}
    bundle.teach(washers[0], add="washer")
    with bundle.load() as classifier:
        assert accuracy(classifier, washers[1], 4) > 0.85
    with original.load(policy="single") as before, bundle.load(policy="single") as after:
        assert accuracy(after, *OLD) == accuracy(before, *OLD)


def test_a_lesson_after_calibrating_again_leaves_the_old_images_their_answers(bundle, lesson):
    """A fit to their labels would change a quarter of them, which costs real models accuracy."""
    images, labels = make_images(120, seed=8)
    bundle.teach(lesson)
    bundle.calibrate(named(images, labels), policy="temperature")
    with bundle.load() as classifier:
        before = [p.index for p in classifier.predict_batch(images)]
        bundle.teach(named(*new_camera(8, seed=12)))
        classifier.reload()
        assert np.mean(np.equal([p.index for p in classifier.predict_batch(images)], before)) > 0.9


def test_a_lesson_of_one_class_shows_that_its_camera_brings_the_classes_closer(bundle):
    """Were fog taken for a shift alone, the class would draw most frames, and 30% be right."""
    images, labels = make_images(600, seed=3)
    foggy, few = images // 3 + 85, np.flatnonzero(labels == 2)[:5]
    bundle.teach(named(foggy[few], labels[few]))
    with bundle.load() as classifier:
        assert accuracy(classifier, foggy, labels) > 0.7
