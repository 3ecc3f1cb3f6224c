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
from edgetta.backends.tensorrt import library
from edgetta.imaging.frames import describe_array
from edgetta.imaging.resample import make_views
from edgetta.imaging.views import Preprocessing, View
from edgetta.package.scope import Value, Writer
from edgetta.package.views import FrameInput
from edgetta.policy.presets import corners, shifts
from tests.support import make_bundle, make_bundle_with_features, make_graph, make_images, run_cli

FRAMES = make_images(200, seed=1)[0].repeat(2, 1).repeat(3, 2)


def assert_like_runtime(bundle, frames=FRAMES, policy=None, precision=None, **options):
    package = edgetta.Bundle(bundle).package(
        bundle.parent / f"{bundle.name}.onnx",
        frame_size=frames.shape[1:3],
        policy=policy,
        **options,
    )
    onnx.checker.check_model(package.path, full_check=True)
    session, wanted = (
        cpu_session(package.path.read_bytes()),
        edgetta.load(bundle, "cpu", policy=policy, precision=precision).predict_batch(frames),
    )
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
    ("output", "size", "words"),
    [
        ("b/model.onnx", 16, "inside a bundle"),
        ("notes.txt", 16, "not a .onnx"),
        ("p.onnx", "720p", "--frame-size is"),
        ("p.onnx", (9, 99999), "from 1 to 8192"),
    ],
)
def test_a_bad_request_is_explained(tmp_path, output, size, words):
    with pytest.raises(edgetta.EdgettaError, match=words):
        edgetta.Bundle(make_bundle(tmp_path / "b")).package(tmp_path / output, frame_size=size)


def test_a_graph_that_answers_otherwise_is_not_written(calibrated, tmp_path, monkeypatch):
    monkeypatch.setattr("edgetta.package.graph.log_softmax", lambda logits: logits * -1)
    with pytest.raises(edgetta.EdgettaError, match="differ from the runtime"):
        edgetta.Bundle(calibrated).package(tmp_path / "p.onnx", frame_size=16)
    assert not list(tmp_path.iterdir())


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
    ends = [
        [onnx.helper.make_tensor_value_info(*end, None)] for end in [("frame", 2), (made.name, 1)]
    ]
    graph = onnx.helper.make_graph(writer.nodes, "views", *ends, writer.constants)
    model = onnx.helper.make_model(
        graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    (found,) = cpu_session(model.SerializeToString()).run(None, {"frame": pixels[None]})
    error = np.abs(found - make_views(describe_array(pixels), views, settings))
    assert error.max() < 2.5 and error.mean() < 0.1


@pytest.mark.skipif(library.installed_package() != "tensorrt_rtx", reason="needs TensorRT-RTX")
@pytest.mark.parametrize("policy", ["staged", "static"])
def test_tensorrt_rtx_builds_both_forms(tmp_path, policy):
    from tests.export.models import SETTINGS, Tiny

    images = make_images(200)
    head = edgetta.finetune(Tiny(), make_images(200, seed=1), tmp_path / "head", **SETTINGS)
    bundle = edgetta.Bundle.export(Tiny(), tmp_path / "b", checkpoint=head)
    bundle.calibrate(images, policy=policy, reject_unknown=True)
    package = bundle.package(tmp_path / "p.onnx", frame_size=(48, 64), static=policy == "static")
    assert has_branches(onnx.load(package.path)) == (policy == "staged")
    found = library.load_library()
    builder = found.start("Builder")
    network = builder.create_network(0)
    parser = found.trt.OnnxParser(network, found.logger)
    assert parser.parse(package.path.read_bytes()), parser.get_error(0)
    assert found.need(
        builder.build_serialized_network(network, builder.create_builder_config()), "build"
    )


def test_it_replaces_its_own_file_and_no_other(tmp_path):
    bundle = edgetta.Bundle(make_bundle(tmp_path / "b"))
    for size in 16, 24:
        assert bundle.package(tmp_path / "ours.onnx", frame_size=size).frame_size == (size, size)
    (tmp_path / "theirs.onnx").write_bytes(make_graph())
    with pytest.raises(edgetta.EdgettaError, match="left alone"):
        bundle.package(tmp_path / "theirs.onnx", frame_size=16)


@pytest.mark.parametrize("name", ["default", "careful", "certified", "ensemble"])
def test_the_format_2_fixtures_policies_are_packaged(tmp_path, name):
    bundle = shutil.copytree(Path(__file__).parent / "bundle/format-2/bundle", tmp_path / "b")
    assert_like_runtime(bundle, policy=name, precision="fp32")


def test_a_policy_fitted_in_int8_brings_that_graph(tmp_path):
    bundle = shutil.copytree(Path(__file__).parent / "bundle/format-2/bundle", tmp_path / "b")
    images, labels = make_images(200)
    edgetta.Bundle(bundle).calibrate(
        (images, np.array(["nut", "bolt", "écrou", "washer"])[labels]), backend="cpu"
    )
    model, _ = assert_like_runtime(bundle, make_images(200, seed=1)[0])
    assert "QuantizeLinear" in {node.op_type for node in model.graph.node}
