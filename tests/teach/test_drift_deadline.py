"""The drift alarm under a deadline, on a fake clock: a pass takes 1 ms, and watching takes 3."""

import pytest

import edgetta
from edgetta.bundle.read import open_bundle
from edgetta.policy.drift.monitor import DriftMonitor
from edgetta.runtime.models import LoadedModels
from tests.support import make_images, new_camera


@pytest.fixture
def load(original, machine, monkeypatch):
    take_in = DriftMonitor._take_in

    def timed_take_in(*arguments, **keywords):
        machine.now += 0.003
        take_in(*arguments, **keywords)

    monkeypatch.setattr(DriftMonitor, "_take_in", timed_take_in)
    models = LoadedModels(open_bundle(original.path), "cpu")
    return lambda **limits: edgetta.Classifier(models, clock=lambda: machine.now, **limits)


def test_watching_costs_no_views_and_makes_no_frame_late(load):
    frames, blind, watching = make_images(400, seed=5)[0], load(deadline_ms=6), load(deadline_ms=6)
    blind._answerer.drift = None
    passes = [[each.predict(frame).passes for frame in frames] for each in (blind, watching)]
    assert passes[0] == passes[1] and max(passes[0]) > 1
    assert watching.stats().late == 0 and watching.stats().drift != 0


def test_the_alarm_sounds_even_if_no_call_has_time_to_spare(load):
    classifier = load(deadline_ms=1)
    for frame in new_camera(200, seed=6)[0]:
        classifier.predict(frame)
    assert classifier.stats().drifted
