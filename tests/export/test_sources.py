import shutil

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

import edgetta
from edgetta.bundle.read import open_bundle
from edgetta.errors import EdgettaError
from edgetta.export.finetune.pipeline import finetune
from edgetta.export.models.published import has_published_head, imagenet_names
from edgetta.export.pipeline import export_bundle
from edgetta.options.export import ExportOptions, FinetuneOptions
from export import deit_small, resnet50, resnet56
from tests.export.models import assert_equals_torch, rows, write_set
from tests.support import make_images


def test_imagenet_names_are_unique():
    labels, ids = imagenet_names("imagenet-1k")
    assert (labels[0], ids[0], len(set(labels))) == ("tench", "n01440764", 1000)
    assert labels[134] == "crane (n02012849)"


def test_a_misspelt_name_gets_the_nearest(tmp_path):
    with pytest.raises(EdgettaError, match="nearest: resnet18"):
        export_bundle(ExportOptions("resnett18", tmp_path / "b"))


def test_a_torchvision_checkpoint_gets_its_own_transform(tmp_path):
    model = torchvision.models.squeezenet1_1(num_classes=4).eval()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    name = "torchvision:squeezenet1_1"
    result = export_bundle(
        ExportOptions(name, tmp_path / "b", checkpoint=tmp_path / "w.pt", input_size="48")
    )
    assert rows(result)["crop_pct"] == (
        "0.875",
        "torchvision's SqueezeNet1_1_Weights.IMAGENET1K_V1",
    )
    assert_equals_torch(result.path, model)


@pytest.fixture
def hugging_face(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        image_size=32, patch_size=8, intermediate_size=8, id2label={0: "ok", 1: "dent"}, **sizes
    )
    torch.manual_seed(0)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(
        tmp_path / "vit"
    )
    return model


def test_a_hugging_face_folder_brings_its_labels_and_processor(tmp_path, hugging_face):
    result = export_bundle(ExportOptions(f"hf:{tmp_path}/vit", tmp_path / "b"))
    manifest = open_bundle(result.path).manifest
    assert (manifest.labels, manifest.main.source) == (("ok", "dent"), "hf:vit")
    assert rows(result)["crop_mode"] == ("squash", "its image processor")
    assert_equals_torch(result.path, lambda x: hugging_face(x).logits)


def test_a_finetuned_hugging_face_model_needs_only_its_checkpoint(tmp_path, hugging_face):
    name, data, checkpoint = f"hf:{tmp_path}/vit", write_set(tmp_path / "data"), tmp_path / "head"
    finetune(FinetuneOptions(name, output=checkpoint, data=data))
    shutil.rmtree(tmp_path / "vit")
    result = export_bundle(ExportOptions(name, tmp_path / "b", checkpoint=checkpoint, data=data))
    assert rows(result)["top-1 fp32"][0] == "100.00%"
    assert open_bundle(result.path).manifest.main.source == "hf:vit"


def test_a_processor_with_other_steps_is_not_trusted(tmp_path, hugging_face):
    from transformers import MobileViTImageProcessor  # it turns RGB into BGR

    sizes = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
    MobileViTImageProcessor(**sizes).save_pretrained(tmp_path / "vit")
    with pytest.raises(EdgettaError, match="--mean"):
        export_bundle(ExportOptions(f"hf:{tmp_path}/vit", tmp_path / "b"))
    with pytest.raises(EdgettaError, match="--channel-order"):
        edgetta.Bundle.export(f"hf:{tmp_path}/vit", tmp_path / "b", input_size=32, mean=0, std=1)


def with_adapter(model, base, folder, classes=2):
    """`model` with a LoRA adapter that changes its answers and has a head of its own."""
    peft = pytest.importorskip("peft")
    model.classifier, model.name_or_path = torch.nn.Linear(8, classes), str(base)
    linear = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    config = peft.LoraConfig(
        target_modules=linear[:-1], modules_to_save=["classifier"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder)
    return lambda x: adapted(x).logits


@pytest.mark.parametrize(
    ("folder", "labels"), [("vit", ("ok", "dent")), ("lora", ("0", "1")), ("lora", ("0", "1", "2"))]
)
def test_an_adapter_is_merged(tmp_path, hugging_face, folder, labels):
    adapted = with_adapter(hugging_face, tmp_path / "vit", tmp_path / folder, len(labels))
    bundle = edgetta.Bundle.export(f"hf:{tmp_path / folder}", tmp_path / "b")
    assert_equals_torch(bundle, adapted)
    assert bundle.labels == labels


def test_a_head_fitted_over_an_adapter_needs_only_its_checkpoint(tmp_path, hugging_face):
    with_adapter(hugging_face, tmp_path / "vit", tmp_path / "lora", 5)
    data = write_set(tmp_path / "data")
    head = edgetta.finetune(f"hf:{tmp_path}/lora", data, tmp_path / "lora" / "head.safetensors")
    bundle = edgetta.Bundle.export(head.path, tmp_path / "b", data=data)
    assert rows(bundle.exported)["top-1 fp32"][0] == "100.00%"


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_is_never_left_out(tmp_path, hugging_face):
    folder = tmp_path / "vit"
    with_adapter(hugging_face, folder, folder / "lora")
    with pytest.raises(EdgettaError, match="may or may not belong"):
        edgetta.Bundle.export(f"hf:{folder}", tmp_path / "b")
    shutil.copytree(folder / "lora", folder, dirs_exist_ok=True)
    for file in "model.safetensors", "adapter_model.safetensors":
        with pytest.raises(EdgettaError, match="adapter, such as LoRA"):
            edgetta.Bundle.export(f"hf:{folder}", tmp_path / "b", checkpoint=folder / file)
    weights = load_file(folder / "adapter_model.safetensors")
    del weights[next(key for key in weights if "lora_B" in key)]
    save_file(weights, folder / "adapter_model.safetensors")
    with pytest.raises(EdgettaError, match=r"does not fit its model.*lora_B"):
        edgetta.Bundle.export(f"hf:{folder}", tmp_path / "b")


def test_published_names_are_not_put_on_other_weights(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "w.pt")
    for labels, first in (None, "0"), ("published", "tench"):
        options = {"checkpoint": tmp_path / "w.pt", "labels": labels, "input_size": 32}
        assert edgetta.Bundle.export("test_resnet", tmp_path / "b", **options).labels[0] == first


def test_a_module_keeps_its_published_names_while_it_has_that_head(data_dir):
    module = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert has_published_head(module)
    module.fc.weight.data[0] += 0.01
    assert not has_published_head(module)


def test_the_deit_recipe_at_another_size(tmp_path):
    model = timm.create_model("deit_small_patch16_224", img_size=32, num_classes=2).eval()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    (tmp_path / "labels.txt").write_text("a\nb\n")
    result = deit_small.export(tmp_path / "w.pt", tmp_path / "labels.txt", tmp_path / "b", "32")
    assert rows(result.exported)["interpolation"] == (
        "bicubic",
        "timm's deit_small_patch16_224.fb_in1k",
    )
    assert_equals_torch(result.path, model)


@pytest.mark.parametrize("kind", ["Dinov2", "ViT", "DeiT"])
def test_a_hugging_face_transformer_is_finetuned_and_exported_at_another_size(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(image_size=48, patch_size=4, **shape)
    model = getattr(transformers, f"{kind}ForImageClassification")(config).eval()
    torch.nn.init.normal_(model.base_model.embeddings.position_embeddings)
    model.save_pretrained(tmp_path / "hf")
    name, settings = f"hf:{tmp_path / 'hf'}", {"mean": 0.5, "std": 0.25, "input_size": 28}
    bundle = edgetta.Bundle.export(name, tmp_path / "b", labels=["a", "b"], **settings)
    main, frame = open_bundle(bundle).manifest.main, make_images(1, size=28)[0]
    assert main.other_sizes == ((16, 16), (20, 20), (24, 24), (32, 32), (36, 36))
    assert "Resize" not in [
        node.op_type for node in onnx.load(bundle.path / "model.onnx").graph.node
    ]
    inputs = torch.tensor(frame / 255 - 0.5).permute(0, 3, 1, 2).float() / 0.25
    wanted = model(inputs, **{"interpolate_pos_encoding": True} if kind != "Dinov2" else {}).logits
    found = bundle.load("cpu").predict(frame[0]).probs
    np.testing.assert_allclose(found, wanted.softmax(1)[0].detach(), atol=1e-4)
    head = edgetta.finetune(name, make_images(40), tmp_path / "head.safetensors", **settings)
    assert edgetta.Bundle.export(name, tmp_path / "c", checkpoint=head).input_size == (3, 28, 28)


def test_multiply_adds_are_counted_as_torch_counts_them(tmp_path):
    from torch.utils.flop_counter import FlopCounterMode

    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = torch.nn.Conv2d(3, 6, 3, 2, groups=3), torch.nn.Linear(6, 2)

        def forward(self, images):
            tokens = self.conv(images).flatten(2)
            return self.head((tokens @ tokens.transpose(1, 2)).mean(2))

    with FlopCounterMode(display=False) as counter:
        (model := Mixed())(torch.zeros(1, 3, 16, 16))
    bundle = edgetta.Bundle.export(model, tmp_path, labels=["a", "b"], input_size=16, mean=0, std=1)
    assert open_bundle(bundle).manifest.main.multiply_adds == counter.get_total_flops() // 2


def test_the_resnet50_recipe_learns_aerial_scenes(tmp_path, data_dir):
    for split in "train", "val":
        for scene in sorted((data_dir / "aid" / split).iterdir())[:3]:
            shutil.copytree(scene, tmp_path / split / scene.name)
    result = resnet50.export(tmp_path / "train", tmp_path / "val", tmp_path / "b", "64")
    assert float(rows(result.exported)["top-1 fp16"][0][:-1]) > 75


def test_a_plain_imagenet_model_matches_wordnet_folders(tmp_path, data_dir):
    for folder in sorted((data_dir / "imagenet-sample").iterdir())[:10]:
        shutil.copytree(folder, tmp_path / "data" / folder.name)
    result = export_bundle(
        ExportOptions("resnet18.a1_in1k", tmp_path / "b", data=tmp_path / "data")
    )
    assert float(rows(result)["top-1 fp32"][0][:-1]) >= 70
    assert open_bundle(result.path).manifest.labels[1] == "goldfish"


def test_the_published_resnet56_scores_its_published_accuracy(tmp_path, data_dir):
    parts = [np.load(data_dir / f"cifar10-{split}.npz") for split in ("val", "test")]
    whole = {key: np.concatenate([part[key] for part in parts]) for key in ("images", "labels")}
    np.savez(tmp_path / "all.npz", **whole)
    model, checkpoint = f"{resnet56.__file__}:cifar10", data_dir / "resnet56-cifar10.th"
    result = export_bundle(
        ExportOptions(model, tmp_path / "b", checkpoint=checkpoint, data=tmp_path / "all.npz")
    )
    value, origin = rows(result)["top-1 fp32"]
    assert (float(value[:-1]), origin) == (pytest.approx(93.39, abs=0.05), "10000 images")


def test_a_bundle_answers_as_timm_does_on_photos(tmp_path, data_dir):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(data_dir.glob("imagenet-sample/*/*.JPEG"))
    with torch.no_grad():
        inputs = (transform(Image.open(path).convert("RGB"))[None] for path in paths)
        theirs = torch.cat([model(one).softmax(1) for one in inputs]).numpy()
    with edgetta.load(
        export_bundle(ExportOptions("resnet18.a1_in1k", tmp_path / "b")).path
    ) as ours:
        probs = np.array([prediction.probs for prediction in ours.predict_batch(paths)])
    assert np.mean(probs.argmax(axis=1) == theirs.argmax(axis=1)) >= 0.99
    assert np.abs(probs - theirs).max() <= 0.03
