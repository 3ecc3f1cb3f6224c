import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import edgetta
from edgetta.build import build_plans
from edgetta.bundle.read import open_bundle
from edgetta.errors import EdgettaError
from edgetta.export.finetune.pipeline import finetune
from edgetta.export.graphs.checks import spread
from edgetta.export.graphs.editing import basic_session
from edgetta.export.graphs.rounding import InputMoments, patches, round_weights
from edgetta.options.export import FinetuneOptions
from tests.export.models import (
    SETTINGS,
    Tiny,
    answers,
    assert_equals_torch,
    export,
    factory,
    rows,
    write_set,
)


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    data, checkpoint = write_set(folder / "data", count=10), folder / "head.safetensors"
    finetune(FinetuneOptions(factory("tiny"), output=checkpoint, data=data, **SETTINGS))
    return export(folder, checkpoint=checkpoint, data=data, precision="int8")


def test_model_onnx_stays_fp32(tmp_path):
    path = export(tmp_path, precision="fp16").path
    assert_equals_torch(path, Tiny())
    assert open_bundle(path).manifest.main.precision == "fp16"
    graph = onnx.load(path / "model.fp16.onnx").graph
    kernels = {tensor.data_type for tensor in graph.initializer if len(tensor.dims) == 4}
    assert kernels == {onnx.TensorProto.FLOAT16}


def test_a_hand_written_layer_norm_survives_real_half_arithmetic(tmp_path):
    path = export(tmp_path, "attention", precision="fp16").path
    inputs, wanted = answers(path)
    model = onnx.load(path / "model.fp16.onnx")
    onnx.checker.check_model(model, full_check=True)
    # ONNX Runtime computes FP16 graphs in FP32 on a CPU, which would hide an overflow.
    values = ReferenceEvaluator(model).run(None, {"images": inputs.numpy()}, intermediate=True)
    arrays = [value for value in values.values() if isinstance(value, np.ndarray)]
    assert max(value.max() for value in arrays if value.dtype == np.float32) > 65504
    assert sum(value.dtype == np.float16 for value in arrays) > 10
    assert values["logits"].dtype == np.float32
    assert np.abs(values["logits"] - wanted).max() < 0.1 * spread(wanted)


def test_int8_is_scored_on_images_that_did_not_set_its_ranges(int8):
    value, origin = rows(int8)["top-1 int8"]
    assert (value, origin) == (
        "100.00%",
        "15 images not used for ranges; +0.00 points against fp32",
    )
    bundle = open_bundle(int8.path)
    probes = bundle.probes(bundle.manifest.main)
    np.testing.assert_array_equal(probes["logits_int8"], answers(int8.path, "int8")[1])
    assert (
        0 < np.abs(probes["logits_int8"] - probes["logits"]).mean() < 0.3 * spread(probes["logits"])
    )


def test_int8_is_symmetric_and_cannot_saturate_without_vnni(int8):
    graph = onnx.load(int8.path / "model.int8.onnx").graph
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    pairs = [node for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert all(values[n.input[2]].dtype == np.int8 and not values[n.input[2]].any() for n in pairs)
    weights = [(values[n.input[0]], values[n.input[1]]) for n in pairs if n.input[0] in values]
    assert len(weights) == 2
    for weight, scale in weights:
        assert np.abs(weight / scale[:, None, None, None]).max() == pytest.approx(64)


def test_onnx_runtime_runs_every_int8_convolution_in_integers(int8, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(int8.path / "model.int8.onnx", options)
    operators = [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node]
    assert [name for name in operators if "Conv" in name] == ["QLinearConv"] * 2


def test_tensorrt_builds_the_int8_graph(int8):
    pytest.importorskip("tensorrt_rtx")
    assert [plan.precision for plan in build_plans(int8.path)] == ["int8"]


def test_a_small_loss_is_warned_of_and_a_large_one_refused(tmp_path, caplog):
    """The classes differ by one grey level, which is under one step of the input's scale."""
    labels = np.arange(60) % 3
    images = np.random.RandomState(0).randint(0, 250, (60, 1, 1, 1)) + np.eye(3)[labels, None, None]
    images = np.broadcast_to(images, (60, 16, 16, 3)).astype(np.uint8)
    options = {"precision": "int8", "mean": (0, 0, 0)}
    with pytest.raises(EdgettaError, match=r"INT8 loses .* nothing was written"):
        export(tmp_path, "colours", data=(images, labels), **options)
    images[10:] = 250 * np.eye(3)[labels[10:], None, None]
    result = export(tmp_path, "colours", data=(images, labels), **options)
    assert rows(result)["top-1 fp32"][0] == "100.00%"
    assert "INT8 loses" in caplog.text


@pytest.mark.parametrize("groups", [1, 2])
def test_compensated_rounding_beats_nearest_on_smooth_images(groups):
    random = np.random.RandomState(0)
    planes = random.randn(4, 40, 40).cumsum(1).cumsum(2).astype(np.float32)
    seen = patches(planes, (3, 3), (1, 1), 1000, random)
    moments = InputMoments(groups, 36 // groups)
    moments.add(seen)
    weights = random.uniform(-60, 60, (16, 36 // groups))

    def error(rounded):
        parts = zip(np.split(seen, groups, 1), np.split(rounded - weights, groups), strict=True)
        return sum(np.square(rows @ change.T).sum() for rows, change in parts)

    assert error(round_weights(weights, moments, 64)) < 0.5 * error(np.rint(weights))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_every_graph_gives_the_features_under_the_head(tmp_path, precision):
    data, module = write_set(tmp_path / "set"), Tiny()
    head = edgetta.finetune(module, data, tmp_path / "head", **SETTINGS)
    bundle = open_bundle(export(tmp_path, checkpoint=head, data=data, precision=precision).path)
    model, (inputs, _), seen = bundle.manifest.main, answers(bundle.path), []
    module.head.register_forward_hook(lambda _, given, __: seen.append(given[0].detach().numpy()))
    module(inputs)
    for file in filter(None, [*model.graphs.values(), model.int8_fp16]):
        session = basic_session(bundle.read(file))
        assert [output.name for output in session.get_outputs()] == ["logits", "features"]
        features = session.run(None, {"images": inputs.numpy()})[1]
        assert features.dtype == np.float32 and model.features == 8
        np.testing.assert_allclose(
            features, seen[0], atol=1e-4 if file.name == "model.onnx" else 0.15
        )
    again = edgetta.Bundle.export(bundle.path / "model.onnx", tmp_path / "again", **SETTINGS)
    assert open_bundle(again).manifest.main.features == 8


@pytest.mark.parametrize("kind", ["cosine", "convolution"])
def test_a_convolution_is_the_head_only_if_it_gives_the_scores(tmp_path, kind):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Conv2d(3, 6, 3), torch.nn.ReLU())
            self.last = torch.nn.Conv2d(6, 8 if kind == "cosine" else 3, 1)
            self.centres = torch.nn.Parameter(torch.randn(1, 3, 8))

        def forward(self, images):
            pooled = self.last(self.body(images)).mean((2, 3))
            if kind == "cosine":
                return 16 * torch.cosine_similarity(pooled[:, None], self.centres, dim=2)
            return pooled

    bundle = edgetta.Bundle.export(Net().eval(), tmp_path / "b", labels=list("abc"), **SETTINGS)
    assert open_bundle(bundle).manifest.main.features == (0 if kind == "cosine" else 6)
