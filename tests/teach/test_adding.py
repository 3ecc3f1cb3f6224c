import numpy as np
import pytest

from edgetta import EdgettaError
from edgetta.teach.confirming import Unconfirmed
from edgetta.teach.harm import Comparison, Comparisons, find_harm
from tests.support import accuracy, make_images, new_camera, templates

NAMES = np.array(["class0", "class1", "class2", "class3", "washer"])
IMAGES, LABELS = make_images(1000, classes=5, seed=3)
OLD, FEW = LABELS < 4, np.flatnonzero(LABELS == 4)[:5]


def in_glare(strength):
    return (IMAGES + strength * templates(1, 16, seed=9)[0]).clip(0, 255).astype(np.uint8)


def test_a_class_from_another_camera_leaves_the_others_their_answers(bundle, original):
    """A fit that put none of the glare down to the camera would cost them four points."""
    images = in_glare(6)
    assert "two photos of each" in str(
        bundle.teach((images[FEW], NAMES[LABELS[FEW]]), add="washer")
    )
    with original.load() as before, bundle.load() as after:
        was, now = (accuracy(each, images[OLD], LABELS[OLD]) for each in (before, after))
        assert now > was - 0.025 and accuracy(after, images[~OLD], 4) > 0.9


@pytest.mark.parametrize(
    ("images", "gain"), [(in_glare(20), 0.2), (IMAGES // 3 + 85, -0.03)], ids=["glare", "fog"]
)
def test_two_photos_of_each_other_class_show_the_camera(bundle, original, images, gain):
    some = np.union1d(FEW, range(10))
    assert "two photos" not in str(bundle.teach((images[some], NAMES[LABELS[some]]), add="washer"))
    with original.load() as before, bundle.load() as after:
        was, now = (accuracy(each, images[OLD], LABELS[OLD]) for each in (before, after))
        assert now > was + gain and accuracy(after, images[~OLD], 4) > 0.8


def test_a_class_alone_is_refused_if_its_pictures_may_show_a_very_unlike_camera(bundle):
    with pytest.raises(EdgettaError, match=r"'washer' are unlike.*two photos of each"):
        bundle.teach((IMAGES[FEW] // 3 + 85, NAMES[LABELS[FEW]]), add="washer")
    assert len(bundle.labels) == 4


def test_an_added_class_is_not_accepted_while_the_alarm_is_on(bundle, washers):
    some = np.union1d(FEW, range(10))
    bundle.teach((IMAGES[some], NAMES[LABELS[some]]), add="washer")
    changed = new_camera(220, seed=6)[0]
    with bundle.load() as classifier:
        assert all(p.accepted for p in classifier.predict_batch(washers[1][:10]))
        classifier.predict_batch(changed[:200])
        answers = classifier.predict_batch([*washers[1][:10], *changed[200:]])
    assert {(p.label == "washer", p.reason) for p in answers} == {(True, "drift"), (False, None)}


def test_an_added_class_cannot_be_left_with_no_images(bundle, washers):
    bundle.teach(washers[0], add="washer")
    with pytest.raises(EdgettaError, match=r"every image of 'washer'.*undo"):
        bundle.teach((washers[0][0], ["shim"] * 5), add="shim")
    assert bundle.labels[4:] == ("washer",)


def test_a_class_that_takes_most_frames_of_its_camera_does_not_hide_the_change(bundle):
    """It takes two in three. The alarm needs 102 frames, or 158 if all are judged together."""
    images = in_glare(20)
    bundle.teach((images[FEW], NAMES[LABELS[FEW]]), add="washer")
    with bundle.load() as classifier:
        answers = [classifier.predict(image) for image in images[OLD][:300]]
    taken = [p for p in answers[130:] if p.label == "washer"]
    assert len(taken) > 90 and {p.reason for p in taken} == {"drift"}


def test_a_batch_of_an_added_class_is_not_drift(bundle):
    bundle.teach((IMAGES[FEW], NAMES[LABELS[FEW]]), add="washer")
    with bundle.load() as classifier:
        batch = IMAGES[~OLD | (np.arange(len(OLD)) % 12 == 0)]
        assert not any(classifier.predict(image).reason == "drift" for image in batch)


def reasons_for_washers(bundle, images):
    with bundle.load() as classifier:
        answers = [classifier.predict(image) for image in images]
    return [p.reason for p in answers if p.label == "washer"]


def test_a_class_that_takes_every_frame_of_its_camera_is_not_accepted(bundle, caplog):
    """The glare makes frames so alike that the alarm would need 550."""
    images = in_glare(30)
    bundle.teach((images[FEW], NAMES[LABELS[FEW]]), add="washer")
    reasons = reasons_for_washers(bundle, images[OLD][:300])
    assert len(reasons) > 290 and set(reasons) == {"unsure"}
    assert caplog.text.count("may be taking their frames") == 1


def test_other_cameras_that_share_a_classifier_do_not_get_such_a_class_accepted(bundle):
    glare, frames = in_glare(30), IMAGES[OLD][:200].copy()
    bundle.teach((glare[FEW], NAMES[LABELS[FEW]]), add="washer")
    frames[::4] = glare[OLD][:200:4]
    reasons = reasons_for_washers(bundle, frames)
    assert len(reasons) > 45 and None not in reasons


def test_a_batch_is_accepted_once_the_lesson_has_grown_to_show_the_others(bundle):
    batch, grown = IMAGES[~OLD][5:], np.union1d(FEW, range(10))
    bundle.teach((IMAGES[FEW], NAMES[LABELS[FEW]]), add="washer")
    bundle.teach((IMAGES[OLD][-8:], NAMES[LABELS[OLD][-8:]]))  # perhaps from another camera
    assert reasons_for_washers(bundle, batch)[-1] == "unsure"
    lesson = IMAGES[grown], NAMES[LABELS[grown]]
    assert "naming it in --add" in str(bundle.teach(lesson))  # which says that the camera is one
    bundle.undo()
    assert "This confirms 'washer'" in str(bundle.teach(lesson, add="washer"))
    assert set(reasons_for_washers(bundle, batch)) == {None}


@pytest.mark.parametrize("with_it", [True, False])
def test_calibrating_again_does_not_confirm_an_added_class(bundle, with_it):
    bundle.teach((IMAGES[FEW], NAMES[LABELS[FEW]]), add="washer")
    some = np.flatnonzero(OLD | with_it)[-300:]
    bundle.calibrate((IMAGES[some], NAMES[LABELS[some]]), policy="temperature")
    assert set(reasons_for_washers(bundle, IMAGES[~OLD][5:105])) == {"unsure"}


def test_images_that_were_taught_before_do_not_confirm_an_added_class(bundle):
    earlier, glare = np.flatnonzero(OLD)[-8:], in_glare(30)
    bundle.teach((IMAGES[earlier], NAMES[LABELS[earlier]]))
    grown = np.concatenate([IMAGES[earlier], glare[FEW]]), NAMES[LABELS[[*earlier, *FEW]]]
    assert "two photos" in str(bundle.teach(grown, add="washer"))
    assert set(reasons_for_washers(bundle, glare[OLD][:400])[-100:]) == {"unsure"}


@pytest.mark.parametrize("others", ["calibration images", "one class"])
def test_only_new_photos_of_most_other_classes_confirm_an_added_class(bundle, others):
    images, labels = make_images(400)  # as the bundle was calibrated on
    if others == "one class":
        images, labels = IMAGES[LABELS == 0], LABELS[LABELS == 0]
    lesson = np.concatenate([IMAGES[FEW], images[:8]]), NAMES[[*LABELS[FEW], *labels[:8]]]
    assert "two photos" in str(bundle.teach(lesson, add="washer"))
    assert "No lesson has confirmed 'washer'" in str(bundle.info())
    assert reasons_for_washers(bundle, IMAGES[~OLD][5:105])[-1] == "unsure"


@pytest.mark.parametrize(("taken", "waiting"), [(1, (5,)), (2, (4, 5))])
def test_a_class_that_takes_the_held_out_photos_of_the_others_is_not_confirmed(taken, waiting):
    truth = np.array([0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 4])
    answers = np.where(np.arange(len(truth)) < taken, 4, truth)
    compared = Comparison(truth, truth < 4, answers, np.ones(len(truth)))
    assert Unconfirmed(waiting=(4, 5), shown=(4,)).after([compared]) == waiting


def test_a_lesson_that_confirms_a_class_needs_no_gain_to_be_fitted_gently(bundle, monkeypatch):
    with bundle.load() as classifier:
        answers = classifier.predict_batch(IMAGES[:200])
    right = np.flatnonzero([p.index for p in answers] == LABELS[:200])
    easiest = sorted(right, key=lambda at: -answers[at].confidence)
    grown = [*FEW, *(at for c in range(4) for at in [a for a in easiest if LABELS[a] == c][:2])]
    bundle.teach((IMAGES[FEW], NAMES[LABELS[FEW]]), add="washer")
    harms = iter(["some harm", None, None])
    monkeypatch.setattr("edgetta.teach.pipeline.find_harm", lambda *_: next(harms))
    taught = bundle.teach((IMAGES[grown], NAMES[LABELS[grown]]), add="washer")
    assert taught.new.before == 1 and "two photos" not in str(taught)


def test_more_photos_of_an_added_class_alone_must_be_confirmed_too(bundle):
    some, glare = np.union1d(FEW, range(10)), in_glare(30)
    bundle.teach((IMAGES[some], NAMES[LABELS[some]]), add="washer")
    assert not bundle.info().to_dict()["unconfirmed"]
    grown = np.concatenate([IMAGES[some], glare[~OLD][5:10]])
    bundle.teach((grown, [*NAMES[LABELS[some]], *["washer"] * 5]))
    assert bundle.info().to_dict()["unconfirmed"] == ["washer"]
    reasons = reasons_for_washers(bundle, glare[:400])
    assert reasons and None not in reasons


def test_a_class_that_took_every_frame_may_lose_its_own_photos_to_be_confirmed():
    truth = np.full(5, 4)
    steady = Comparison(truth, truth == 4, truth, np.ones(5))
    compared = Comparisons(steady, steady, Comparison(truth, truth == 4, truth * 0, np.ones(5)))
    assert "earlier taught" in find_harm(compared, NAMES, []) and not find_harm(
        compared, NAMES, [4]
    )


def test_a_policy_with_no_alarm_never_accepts_a_class_that_was_added_alone(bundle):
    bundle.teach((IMAGES[FEW], NAMES[LABELS[FEW]]), add="washer")
    bundle.calibrate((IMAGES[-18:], NAMES[LABELS[-18:]]), policy="temperature")
    assert set(reasons_for_washers(bundle, IMAGES[100:200])) == {"unsure"}
    with bundle.load(policy="single") as classifier:
        assert not classifier.predict(IMAGES[FEW[0]]).accepted
