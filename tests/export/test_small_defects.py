"""How `finetune` chooses a crop and a head, and the maps that `export` stores."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import edgetta
from edgetta.backends.cpu import cpu_session
from edgetta.bundle.manifest import FEATURES, INPUT
from edgetta.bundle.read import open_bundle
from edgetta.errors import EdgettaError
from edgetta.export.finetune import choice
from edgetta.export.finetune.layers import find_head
from edgetta.export.finetune.stages import find_stages
from edgetta.export.models.opening import open_torch_model
from edgetta.options.export import ExportOptions
from edgetta.runtime.explaining.activation import run_maps
from tests.export.models import SETTINGS, Attention, Tiny, answers, export, rows, write_set


class Staged(nn.Sequential):
    edgetta_preprocessing = SETTINGS | {"input_size": 32, "crop_pct": 0.875}

    def __init__(self, *top):
        torch.manual_seed(0)
        stages = [nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()) for a, b in [(3, 12), (12, 8)]]
        super().__init__(*stages, *top or (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)))


def belts(count=80, seed=0, width=96):
    """Wide images of many tints. Half have a small red spot near the left end."""
    random = np.random.default_rng(seed)
    images = random.normal(110, 25, (count, 1, 1, 3)) + random.normal(0, 12, (count, 32, width, 3))
    for image, top in zip(images[::2], random.integers(2, 26, count), strict=False):
        image[top : top + 4, 4:16] += 120, -70, -70
    labels = ["spot", "ok"] * (count // 2)
    return images.clip(0, 255).astype(np.uint8), labels, np.arange(count)


def balanced(result):
    return float(rows(result)["balanced accuracy"][0][:-1])


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return edgetta.finetune(Staged(), belts(), tmp_path_factory.mktemp("spots") / "head")


def test_a_small_spot_near_the_edge_gets_the_whole_image_and_a_mean_max_head(head, tmp_path):
    chosen = [rows(head)[item][0] for item in ("crop_mode", "crop_pct", "head")]
    assert chosen == ["squash", "1.0", "mean-max of 0 and 1"]
    assert balanced(head) > 95 and "cuts off" not in str(head)
    cropped = edgetta.finetune(Staged(), belts(), tmp_path / "head", crop_mode="center")
    assert balanced(cropped) < 65 and "cuts off 74% of a typical image" in cropped.notes[0]


def test_the_crop_is_kept_where_it_hides_only_clutter(tmp_path):
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (80, 1, 6, 3)).repeat(32, 1).repeat(16, 2).astype(np.uint8)
    images[:, :, 32:64] = random.normal(100, 3, (80, 32, 32, 3))
    images[::2, :, 32:64, 0] += 15
    data = images, ["warm", "cold"] * 40, np.arange(80)
    head = edgetta.finetune(Staged(), data, tmp_path / "head", head="plain")
    assert (rows(head)["crop_mode"][0], rows(head)["crop_pct"][0]) == ("center", "0.875")
    bundle = edgetta.Bundle.export(Staged(), tmp_path / "bundle", checkpoint=head, data=data)
    assert rows(bundle.exported)["top-1 fp32"][0] == "100.00%"
    assert "cuts off 74%" in bundle.exported.notes[0]
    Image.fromarray(np.vstack(images)).save(tmp_path / "all.png")  # but boxes are never cropped
    boxes = [f"all.png,{data[1][at]},{at},0,{32 * at},96,{32 * at + 32}" for at in range(80)]
    (tmp_path / "set.csv").write_text("\n".join(["path,label,group,x1,y1,x2,y2", *boxes]))
    head = edgetta.finetune(Staged(), tmp_path / "set.csv", tmp_path / "boxes", head="plain")
    assert rows(head)["crop_mode"][0] == "squash"


def test_images_are_run_once_where_the_crop_hardly_differs(tmp_path, monkeypatch):
    passes, run, module = [], choice.head_inputs, Staged()
    monkeypatch.setattr(choice, "head_inputs", lambda *given: passes.append(1) or run(*given))
    module.edgetta_preprocessing = SETTINGS | {"crop_pct": 0.95}
    head = edgetta.finetune(module, belts(20, width=32), tmp_path / "head")
    assert len(passes) == 1 and rows(head)["crop_mode"][0] == "squash"


def test_near_copies_do_not_flatter_the_held_out_figure(tmp_path):
    random = np.random.default_rng(0)
    parts = random.integers(40, 200, (40, 8, 8, 3)).repeat(4, 1).repeat(4, 2)
    images = (parts.repeat(5, 0) + random.integers(0, 4, (200, 32, 32, 3))).astype(np.uint8)
    labels = np.repeat(["a", "b"], 100)
    apart = edgetta.finetune(Staged(), (images, labels, np.arange(200)), tmp_path / "head")
    joined = edgetta.finetune(Staged(), (images, labels), tmp_path / "head")
    assert balanced(apart) > 90 and balanced(joined) < 70


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_mean_max_head_exports_with_no_flags(head, tmp_path, precision):
    data = belts(seed=1)
    bundle = edgetta.Bundle.export(
        Staged(), tmp_path, checkpoint=head, data=data, precision=precision
    )
    assert float(rows(bundle.exported)[f"top-1 {precision}"][0][:-1]) > 90
    stored, (inputs, logits) = open_bundle(bundle), answers(bundle)
    model, state = stored.manifest.main, load_file(head.path)
    assert model.features == 2 * (12 + 8) and len(model.other_sizes) > 2 and model.maps
    session = cpu_session(stored.read(model.graphs["fp32"]))
    (features,) = session.run([FEATURES], {INPUT: inputs.numpy()})
    wanted = nn.functional.linear(torch.tensor(features), state["4.weight"], state["4.bias"])
    np.testing.assert_allclose(logits, wanted, rtol=1e-3, atol=1e-3)
    assert len(session.get_outputs()) == 2


def test_a_mean_max_checkpoint_can_be_the_backbone_of_a_plain_head(head, tmp_path):
    again = edgetta.finetune(Staged(), belts(20), tmp_path / "head", checkpoint=head, head="plain")
    assert load_file(again.path)["4.weight"].shape == (2, 8)
    edgetta.Bundle.export(Staged(), tmp_path / "bundle", checkpoint=again)


def test_a_transformer_keeps_its_plain_head(tmp_path):
    data = write_set(tmp_path / "data")
    assert (
        rows(edgetta.finetune(Attention(), data, tmp_path / "a", **SETTINGS))["head"][0] == "plain"
    )
    with pytest.raises(EdgettaError, match="cannot have a mean-max head"):
        edgetta.finetune(Attention(), data, tmp_path / "b", head="mean-max", **SETTINGS)


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("resnet14t", {"layer3": 1024, "layer4": 2048}),
        ("mobilenetv2_050", {"blocks.4": 48, "bn2": 1280}),
        ("test_convnext", {"stages.2": 48, "norm_pre": 64}),
        ("test_vit", {}),
    ],
)
def test_the_last_two_stages_are_found(name, stages):
    model = open_torch_model(ExportOptions(timm.create_model(name)))
    assert find_stages(model, find_head(model)) == stages


class ChannelsLast(nn.Module):
    def forward(self, maps):
        return maps.permute(0, 2, 3, 1).mean((1, 2))


@pytest.mark.parametrize(
    "make",
    [
        Tiny,
        lambda: Tiny(1, after=torch.sigmoid),
        lambda: Staged(nn.AdaptiveMaxPool2d(1), nn.Conv2d(8, 3, 1), nn.Flatten()),
        lambda: Staged(nn.Conv2d(8, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        lambda: Staged(ChannelsLast(), nn.Linear(8, 3, bias=False)),
    ],
)
def test_the_stored_maps_add_up_to_the_logits(tmp_path, make):
    stored = open_bundle(edgetta.Bundle.export(make(), tmp_path, **SETTINGS))
    model, (inputs, logits) = stored.manifest.main, answers(tmp_path)
    session = cpu_session(stored.read(model.graphs["fp32"]) + stored.read(model.maps))
    weight, [(pooling, maps)] = run_maps(session, inputs.numpy())
    scores = (np.mean if pooling == "mean" else np.max)(maps, axis=(2, 3)) @ weight.T
    assert maps.shape[1] == 8 and maps.shape[2] > 1 and len(stored.read(model.maps)) < 1000
    np.testing.assert_allclose(scores - scores[0], logits - logits[0], atol=1e-4)


def test_no_maps_are_stored_where_they_would_not_explain_the_logits(tmp_path):
    scaled = edgetta.Bundle.export(Tiny(after=lambda x: x * x), tmp_path / "a", **SETTINGS).exported
    for result in scaled, export(tmp_path, "attention"):
        assert rows(result)["heat maps"][0] == "occlusion"
        assert open_bundle(result).manifest.main.maps is None
