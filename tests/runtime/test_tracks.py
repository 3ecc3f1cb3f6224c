"""A stream's memory and its choice of tracks, on made-up logits."""

import tracemalloc

import numpy as np
import pytest
from msgspec.structs import replace

from edgetta.policy.presets import FIRST, plain_mean
from edgetta.policy.schema import Streaming
from edgetta.runtime.prediction import predictions
from edgetta.runtime.tracks import Tracks
from tests.support import decided

POLICY = plain_mean([FIRST])
SURE, UNSURE, OTHER = [9, 0, 0], [0.5, 0, -3], [0, 9, 0]


class Scene:
    def __init__(self, policy=POLICY, classes=3, **options):
        self.policy, self.tracks = policy, Tracks(policy, classes, **options)
        self.labels = tuple(map(str, range(classes)))

    def show(self, logits, moved=0.0, most=np.inf):
        """`logits` maps ids to what the model would say. `moved` is the change from the start."""
        samples = np.full((len(logits), 3, 32, 32), 50 + round(40.2 * moved), np.uint8)
        samples[..., 16:] += 80
        ids, self.ran = list(logits), []
        table = np.array(list(logits.values()), np.float32)[:, None]

        def answer(rows):
            self.ran += [ids[row] for row in rows]
            return decided(self.policy, rows, lambda _, at: table[at])

        self.tracks.next_frame()
        answers = self.tracks.follow(ids, samples, answer, lambda *_: most)
        return predictions(answers, self.labels, 0.0, False)

    def follow(self, frames, **options):
        return [self.show({1: logits}, **options)[0] for logits in frames]


@pytest.mark.parametrize("max_reuse", [1, 4])
def test_a_sure_still_object_is_reused_for_max_reuse_frames(max_reuse):
    answers = Scene(max_reuse=max_reuse).follow([SURE] * 10)
    assert [p.age for p in answers] == [at % (max_reuse + 1) for at in range(10)]
    assert [p.stop for p in answers] == ["reused" if p.age else "confident" for p in answers]


def test_an_unsure_object_is_looked_at_for_a_while_and_copies_add_no_confidence():
    answers = Scene().follow([UNSURE] * 100)
    assert [p.stop for p in answers[8:11]] == ["continuing", "exhausted", "reused"]
    np.testing.assert_allclose(answers[-1].probs, answers[0].probs, atol=1e-5)


def test_evidence_is_a_fading_mean_of_log_probabilities():
    answer = Scene().follow([[1, 0, 0], [0, 0.5, 0]])[-1]
    expected = np.exp((0.7 * np.array([1, 0, 0]) + [0, 0.5, 0]) / 1.7)
    np.testing.assert_allclose(answer.probs, expected / expected.sum(), rtol=1e-5)
    assert answer.index == 0


def test_a_near_tie_keeps_the_label_and_says_that_it_is_a_tie():
    _, tied, flipped = Scene().follow([[0.2, 0, -9], [0, 0.6, -9], [0, 2, -9]])
    assert (tied.index, tied.probs.argmax(), flipped.index) == (0, 0, 1)
    assert tied.probs[0] == pytest.approx(0.5, abs=1e-3)


def test_one_weak_frame_does_not_flip_a_label_but_a_sure_one_does():
    frames = [[3, 0, 0]] * 3 + [[0, 1, 0], [3, 0, 0], OTHER]
    assert [p.index for p in Scene().follow(frames)] == [0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("max_reuse", [1, 4, 9])
@pytest.mark.parametrize("before", [[30, 0, 0], [4, 0, 0], [0.3, 0, 0]])
@pytest.mark.parametrize("after", [OTHER, [0, 0.01, 0]])
def test_any_change_is_followed_within_max_reuse_and_two(max_reuse, before, after):
    for start in range(1, 22):
        answers = Scene(max_reuse=max_reuse).follow([before] * start + [after] * (max_reuse + 5))
        assert {p.index for p in answers[start + max_reuse + 1 :]} == {1}


def lively_scene():
    """A sure object that has been seen to move about, and is back at the start."""
    scene = Scene()
    for moved in 0, 1, 0, 1, 0:
        scene.follow([SURE], moved=moved)
    return scene


def test_any_frame_overrules_the_evidence_if_a_still_object_has_changed():
    scene = Scene()
    scene.follow([SURE] * 12)
    assert scene.follow([[0, 1, 0]], moved=0.9)[0].index == 1


@pytest.mark.parametrize(("moved", "age", "label"), [(0.25, 1, 0), (0.9, 0, 0), (1.4, 0, 1)])
def test_a_change_brings_a_pass_and_a_cut_clears_the_evidence(moved, age, label):
    (answer,) = lively_scene().follow([[0, 1, 0]], moved=moved)
    assert (answer.age, answer.index) == (age, label)


@pytest.mark.parametrize(("moved", "label"), [(0.7, 0), (1.0, 1)])
def test_near_a_cut_it_takes_less_to_overrule_the_evidence(moved, label):
    assert lively_scene().follow([[0, 3, 0]], moved=moved)[0].index == label


def test_the_reruns_of_many_tracks_are_spread():
    scene, counts = Scene(), []
    for _ in range(20):
        assert max(p.age for p in scene.show(dict.fromkeys(range(30), SURE))) <= 4
        counts.append(len(scene.ran))
    assert counts == [30] + [6] * 19


def test_under_a_deadline_new_tracks_go_first_and_none_starves():
    scene, known = Scene(max_reuse=1), {"sure": SURE, "unsure": UNSURE}
    scene.show(known)
    _, waiting, _ = scene.show(known | {"new": SURE}, most=1)
    assert scene.ran == ["new"] and (waiting.stop, waiting.accepted) == ("deadline", True)
    old, _, newer = scene.show(known | {"newer": SURE}, most=0)
    assert (old.age, old.index, old.reason, newer) == (2, 0, "unsure", None)
    assert np.min([[p.age for p in scene.show(known, most=1)] for _ in range(4)], 0).tolist() == [
        0,
        0,
    ]


def test_with_a_target_an_answer_that_missed_its_look_is_not_accepted():
    scene = Scene(replace(POLICY, target_accuracy=0.9, stream=Streaming(accept_above=0.5)))
    assert scene.follow([UNSURE])[0].accepted and not scene.follow([UNSURE], most=0)[0].accepted


def test_an_untracked_box_is_not_remembered():
    scene = Scene()
    assert [scene.show({None: logits})[0].index for logits in (SURE, [0, 1, 0])] == [0, 1]


def test_tracks_are_dropped_when_unseen_or_too_many():
    scene = Scene()
    for first in range(0, 300, 3):
        scene.show(dict.fromkeys(range(first, first + 3), SURE))
    assert len(scene.tracks) == 61 * 3
    for first in range(0, 12_000, 4000):
        scene.show(dict.fromkeys(range(first, first + 4000), SURE))
    scene.tracks.next_frame()
    assert len(scene.tracks) == 8192


def test_many_classes_take_no_more_memory_and_keep_their_likeliest():
    scene, logits = Scene(classes=10_000), np.linspace(-9, 0, 10_000)
    logits[[5, 7]] = 22, 14
    tracemalloc.start()
    first = scene.show(dict.fromkeys(range(100), logits))[0]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    (reused,) = scene.show({0: logits})
    assert held < 100 * 8000 and reused.stop == "reused" and reused.topk(9) == first.topk(9)
    assert reused.probs.sum() == pytest.approx(1, abs=1e-5)


def test_costs_choose_the_label_and_a_costlier_one_is_taken_at_once():
    scene = Scene(replace(POLICY, costs=(1, 500, 1)))
    sure, costly = scene.follow([[8, 0, -9], [6, 0, -9]])
    assert (sure.index, sure.stop, costly.index) == (0, "continuing", 1)
