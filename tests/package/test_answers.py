"""Packaged graphs against the runtime."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import edgetta
from edgetta.backends.cpu import cpu_session
from edgetta.bundle.write import update
from edgetta.imaging.frames import describe_array
from edgetta.imaging.resample import make_views
from edgetta.imaging.views import Preprocessing, View
from edgetta.package.scope import Value, Writer
from edgetta.package.views import FrameInput
from edgetta.policy.presets import corners, shifts
from tests.support import (
    make_bundle,
    make_bundle_with_features,
    make_graph,
    make_images,
    named,
    run_cli,
    taught_pair,
)

FORMAT_2 = Path(__file__).parents[1] / "bundle/format-2/bundle"
FRAMES = make_images(200, seed=1)[0].repeat(2, 1).repeat(3, 2)


def assert_like_runtime(bundle, frames=FRAMES, policy=None, precision=None, **options):
    package = edgetta.Bundle(bundle).package(
        bundle.parent / f"{bundle.name}.onnx",
        frame_size=frames.shape[1:3],
        policy=policy,
        **options,
    )
    onnx.checker.check_model(package.path, full_check=True)
    classifier = edgetta.load(bundle, "cpu", policy=policy, precision=precision)
    classifier._answerer.drift = None  # a packaged file has no alarm
    session, wanted = cpu_session(package.path.read_bytes()), classifier.predict_batch(frames)
    probs, index, accepted, passes = map(
        np.concatenate, zip(*(session.run(None, {"frame": f[None]}) for f in frames), strict=True)
    )
    same = np.isclose(passes, [p.passes for p in wanted])
    assert same.mean() >= 0.99 and np.mean(index == [p.index for p in wanted]) >= 0.995
    assert np.abs(probs - [p.probs for p in wanted])[same].max() < 0.02
    assert np.mean(accepted == [p.accepted for p in wanted]) >= 0.99
    return onnx.load(package.path), wanted


def has_branches(model):
    return any(node.op_type == "If" for node in model.graph.node)


@pytest.mark.parametrize(
    "request_",
    [
        {"budget": 2},
        {"budget": 3, "keep_label": True},
        {"cost": {"class1": 10}},
        {"max_miss": {"class1": 0.1}, "class_share": {"class1": 0.02}},
        {"fit": "squash"},
        {"policy": "sa-tts-4-tiers"},
        {"policy": "sa-tts-stable"},
        {"policy": "adaptive-mix-3"},
    ],
    ids=str,
)
def test_each_kind_of_policy_answers_as_the_runtime_does(tmp_path, val_set, request_):
    bundle = make_bundle(tmp_path / "b")
    edgetta.Bundle(bundle).calibrate(val_set, **request_)
    model, answers = assert_like_runtime(
        bundle, FRAMES if "fit" in request_ else FRAMES[:, :, ::3].repeat(2, 2)
    )
    assert has_branches(model) == (len({p.passes for p in answers}) > 1)


def test_a_taught_pair_with_an_added_class(tmp_path):
    bundle = taught_pair(tmp_path).path
    _, answers = assert_like_runtime(bundle, make_images(300, classes=5, seed=1)[0])
    assert "washer" in {p.label for p in answers} and len({p.passes for p in answers}) > 1


def test_only_a_blank_class_needs_no_contrast(tmp_path):
    bundle = edgetta.Bundle(make_bundle_with_features(tmp_path / "b"))
    bundle.calibrate(make_images(100), budget=1)
    flat = np.arange(0, 256, 5, np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8)
    images, names = named(*make_images(8, seed=5))
    bundle.teach((np.concatenate([flat[12:17], images]), [*["empty"] * 5, *names]), add="empty")
    assert {p.accepted for p in assert_like_runtime(bundle.path, flat)[1]} == {True, False}


def test_a_class_that_was_added_alone_is_named_but_never_accepted(tmp_path):
    bundle = edgetta.Bundle(make_bundle_with_features(tmp_path / "b"))
    bundle.calibrate(make_images(100), budget=1)
    images, labels = make_images(200, classes=5, seed=3)
    bundle.teach((images[labels == 4][:5], ["washer"] * 5), add="washer")
    model, answers = assert_like_runtime(bundle.path, images)
    assert {(p.label == "washer", p.accepted) for p in answers} == {(True, False), (False, True)}
    assert "never accepts 'washer'" in model.metadata_props[1].value


def test_views_of_several_sizes_share_one_copy_of_the_weights(thrifty, tmp_path):
    model, answers = assert_like_runtime(shutil.copytree(thrifty, tmp_path / "b"))
    assert len({p.passes for p in answers}) > 2
    assert sum(list(tensor.dims) == [768, 4] for tensor in model.graph.initializer) == 1
    assert json.loads(model.metadata_props[0].value) == [f"class{n}" for n in range(4)]


def test_an_ensemble_brings_its_second_model(tmp_path, val_set):
    bundle, second = (
        make_bundle(tmp_path / "b"),
        make_bundle(tmp_path / "s", size=24, graph=make_graph(size=24, seed=3)),
    )
    edgetta.Bundle(bundle).calibrate(val_set, policy="sa-tts-ensemble", second=second)
    assert max(p.passes for p in assert_like_runtime(bundle)[1]) > 10


def test_the_verdict_is_inside(tmp_path):
    bundle = make_bundle_with_features(tmp_path / "b")
    edgetta.Bundle(bundle).calibrate(make_images(1000), target_accuracy=0.9, reject_unknown=True)
    frames = make_images(200, seed=1)[0]
    frames[:5], frames[5:40] = 0, make_images(35, classes=9, seed=2)[0]
    assert {p.reason for p in assert_like_runtime(bundle, frames)[1]} == {
        None,
        "unsure",
        "unknown",
        "bad frame",
    }


def test_blank_and_saturated_frames_are_not_accepted(calibrated, tmp_path):
    frames = make_images(8, seed=1)[0]
    frames[0], frames[1], frames[2], frames[3] = 0, 90, 255, 0
    frames[3, 8:] = 255  # enough contrast, but clipped
    bundle = shutil.copytree(calibrated, tmp_path / "b")
    _, answers = assert_like_runtime(bundle, frames, precision="fp32")
    assert [p.reason for p in answers] == ["bad frame"] * 4 + [None] * 4


def test_a_file_that_accepts_blank_frames_says_so(calibrated, tmp_path):
    for policy in "default", "tta-4":
        package = edgetta.Bundle(calibrated).package(
            tmp_path / "p.onnx", frame_size=16, policy=policy
        )
        black = {"frame": np.zeros((1, 16, 16, 3), np.uint8)}
        (accepted,) = cpu_session(package.path).run(["accepted"], black)[0]
        assert accepted == ("Blank frames are accepted" in str(package)) == (policy == "tta-4")


def test_a_model_that_overflows_is_not_accepted(tmp_path):
    model = onnx.load(
        edgetta.Bundle(make_bundle(tmp_path / "b")).package(tmp_path / "p.onnx", frame_size=16).path
    )
    (weights,) = (tensor for tensor in model.graph.initializer if list(tensor.dims) == [768, 4])
    weights.raw_data = np.full((768, 4), 3e38, np.float32).tobytes()
    white = np.full((1, 16, 16, 3), 255, np.uint8)
    assert not cpu_session(model.SerializeToString()).run(["accepted"], {"frame": white})[0]


def test_a_pixel_range_is_stated_and_gives_the_runtimes_answers(calibrated, tmp_path):
    bundle = shutil.copytree(calibrated, tmp_path / "b")
    update(bundle, lambda manifest: replace(manifest, pixel_range=(7000, 9000)), {})
    package = edgetta.Bundle(bundle).package(tmp_path / "p.onnx", frame_size=16)
    assert "(v - 7000) * 255 / 2000, rounded and clipped" in str(package)
    session, classifier = cpu_session(package.path), edgetta.load(bundle, "cpu")
    low, high = json.loads(session.get_modelmeta().custom_metadata_map["pixel_range"])
    for deep in make_images(12, seed=1)[0].astype(np.uint16) * 9 + 6850:
        levels = ((deep - float(low)) * 255 / (high - low)).round().clip(0, 255).astype(np.uint8)
        (probs,) = session.run(["probs"], {"frame": levels[None]})
        assert probs[0] == pytest.approx(classifier.predict(deep, color="rgb").probs, abs=0.02)


def test_static_takes_the_fixed_set_that_calibrate_fits(calibrated, val_set, tmp_path, capsys):
    bundle = shutil.copytree(calibrated, tmp_path / "b")
    command = (
        "package",
        "--engine",
        bundle,
        "--frame-size",
        "32x48",
        "--static",
        "-o",
        tmp_path / "p.onnx",
    )
    assert "--policy static --name static" in run_cli(capsys, *command).err
    fitted = edgetta.Bundle(bundle).calibrate(val_set, policy="static", name="static")
    assert fitted.after.passes == 4 and fitted.after.gain > 0
    assert "Policy 'static'" in run_cli(capsys, *command).out
    assert not has_branches(assert_like_runtime(bundle, policy="static", static=True)[0])


@pytest.mark.parametrize(
    "interpolation", ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
)
@pytest.mark.parametrize(
    ("mode", "kept"), [("center", 0.9), ("squash", 1.0), ("border", 1.0), ("center", 1.2)]
)
@pytest.mark.parametrize("shape", [(97, 31), (9, 14)])
def test_views_are_the_cpus(interpolation, mode, kept, shape):
    settings = Preprocessing(
        (3, 12, 16), (0.4,) * 3, (1 / 255,) * 3, kept, mode, interpolation, "down-first-if-tall"
    )
    views = (
        View(),
        replace(corners(0.875)[1], flip=True),
        *shifts(0.2)[:2],
        View(gain=1.2, offset=-0.1),
    )
    pixels, writer = np.random.default_rng(0).integers(0, 250, (*shape, 3), np.uint8), Writer()
    made = FrameInput(Value(writer, "frame"), shape).views(views, settings, {})
    planes = pixels.transpose(2, 0, 1)[None].astype(np.float32)
    ends = [
        [onnx.helper.make_tensor_value_info(*end, None)] for end in [("frame", 1), (made.name, 1)]
    ]
    graph = onnx.helper.make_graph(writer.nodes, "views", *ends, writer.constants)
    model = onnx.helper.make_model(
        graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    (found,) = cpu_session(model.SerializeToString()).run(None, {"frame": planes})
    error = np.abs(found - make_views(describe_array(pixels), views, settings))
    assert error.max() < 2.5 and error.mean() < 0.1


@pytest.mark.parametrize("name", ["default", "careful", "certified", "ensemble"])
def test_the_format_2_fixtures_policies_are_packaged(tmp_path, name):
    bundle = shutil.copytree(FORMAT_2, tmp_path / "b")
    assert_like_runtime(bundle, policy=name, precision="fp32")


def test_a_policy_fitted_in_int8_brings_that_graph(tmp_path):
    bundle = shutil.copytree(FORMAT_2, tmp_path / "b")
    images, labels = make_images(200)
    edgetta.Bundle(bundle).calibrate(
        (images, np.array(["nut", "bolt", "écrou", "washer"])[labels]), backend="cpu"
    )
    model, _ = assert_like_runtime(bundle, make_images(200, seed=1)[0])
    assert "QuantizeLinear" in {node.op_type for node in model.graph.node}
