"""The packaged graph's own arithmetic stays within FP16's range."""

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import edgetta
from edgetta.bundle.write import update
from edgetta.imaging.quality import measure_quality
from edgetta.imaging.resample import normalise
from edgetta.imaging.views import Preprocessing, View
from edgetta.package import quality
from edgetta.package.scope import Value, Writer
from edgetta.policy.schema import Policy, Route, Stage, Term
from tests.package.half import run_in_fp16
from tests.support import make_bundle, make_bundle_with_features, make_graph, make_images

FRAMES = make_images(40, seed=1)[0]
FRAMES[0], FRAMES[1], FRAMES[2] = 0, 255, 255 * (FRAMES[2] > 128)


def assert_like_runtime_in_fp16(bundle):
    package = edgetta.Bundle(bundle).package(bundle.parent / "p.onnx", frame_size=16)
    probs, index, accepted, passes = run_in_fp16(onnx.load(package.path).graph, FRAMES)
    wanted = edgetta.load(bundle, "cpu").predict_batch(FRAMES)
    assert accepted.tolist() == [p.accepted for p in wanted]
    assert index.tolist() == [p.index for p in wanted]
    assert passes.tolist() == [p.passes for p in wanted]
    assert np.abs(probs - [p.probs for p in wanted]).max() < 0.02
    return wanted


@pytest.fixture(scope="module")
def extreme(tmp_path_factory, val_set):
    """A bundle whose logits are so far apart that most probabilities are zero in FP16."""
    bundle = make_bundle(tmp_path_factory.mktemp("extreme") / "b", graph=make_graph(scale=300))
    edgetta.Bundle(bundle).calibrate(val_set)
    return bundle


def with_policy(bundle, policy):
    def change(manifest):
        fitted = replace(manifest.policies["default"], policy=policy, stage_shares=(), drift=None)
        return replace(manifest, policies={"default": fitted})

    return update(bundle, change, {}).path


@pytest.mark.parametrize("pool", ["mean", "log"])
@pytest.mark.parametrize(
    ("feature", "above", "settings"),
    [
        ("entropy", 0.01, {"keep_label": True}),
        ("disagreement", 0.01, {}),
        ("margin", 0.01, {"accept_above": 0.6}),
        ("cost_margin", 0.01, {"costs": (1e-6, 1e6, 1, 1)}),
    ],
    ids=str,
)
def test_fusion_and_stress(extreme, pool, feature, above, settings):
    shared = {"pool": pool, "temperature": 15.0, "disagreement_softening": 2.0}
    first = Stage(
        (View(), View(flip=True)),
        (3.0, 1.0),
        stress=(Term(feature, mean=0.2, std=1e-6),),
        routes=(Route(1, (above - 0.2) / 1e-6),),
        **shared,
    )
    second = Stage((View(x=0.0625), View(y=0.0625)), (1.0, 0.0, 2.0, 2.0), **shared)
    answers = assert_like_runtime_in_fp16(with_policy(extreme, Policy((first, second), **settings)))
    assert {p.passes for p in answers} == {2, 4}


def test_a_threshold_that_fp16_rounds_to_1(extreme):
    policy = Policy((Stage((View(),), temperature=4.0),), accept_above=0.99995)
    answers = assert_like_runtime_in_fp16(with_policy(extreme, policy))
    assert any(np.float16(p.confidence) == 1 and p.reason == "unsure" for p in answers)


def test_the_check_for_unknown_objects(tmp_path):
    bundle = make_bundle_with_features(tmp_path / "b")
    edgetta.Bundle(bundle).calibrate(make_images(1000), reject_unknown=True, reject_share=0.2)
    assert {p.reason for p in assert_like_runtime_in_fp16(bundle)} == {None, "unknown", "bad frame"}


@pytest.mark.parametrize("size", [(32, 32), (224, 224), (111, 4096)])
def test_quality(size):
    settings = Preprocessing((3, *size), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    noise = np.random.default_rng(0).integers(0, 256, size)
    checks = np.indices(size).sum(0) % 2
    greys = [noise, 0 * noise, 0 * noise + 255, 255 * checks, 255 * (noise == 0), 200 + noise % 3]
    inputs = normalise(np.array(greys, np.uint8)[..., None].repeat(3, 3), settings)
    writer = Writer()
    made = quality.measure_quality(Value(writer, "frame"), settings)
    ends = [[onnx.helper.make_empty_tensor_value_info(name)] for name in ("frame", made.name)]
    graph = onnx.helper.make_graph(writer.nodes, "quality", *ends, writer.constants)
    (found,) = run_in_fp16(graph, inputs.astype(np.float16))
    assert found == pytest.approx(measure_quality(inputs, settings)[:, :3], rel=0.03, abs=0.07)
