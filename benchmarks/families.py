"""Export a small member of each timm family, check it against torch, and build it with TensorRT.

    python -m benchmarks.families

Rows are cached in benchmarks/work/families; delete that folder to measure again.
"""

import json
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch

import edgetta
from benchmarks.publish import publish, table
from edgetta.errors import EdgettaError
from edgetta.export.graphs.checks import spread
from edgetta.export.probes import probe_images
from edgetta.imaging.resample import normalise
from edgetta.imaging.views import Preprocessing

CACHE = Path(__file__).parent / "work" / "families"
FAMILIES = {
    "ResNet": "resnet10t",
    "MobileNetV2": "mobilenetv2_050",
    "MobileNetV3": "mobilenetv3_small_050",
    "MobileNetV4": "mobilenetv4_conv_small_050",
    "EfficientNet": "efficientnet_b0",
    "EfficientNet, `tf_`": "tf_efficientnet_lite0",
    "ConvNeXt": "convnext_atto",
    "ConvNeXt V2": "convnextv2_atto",
    "RegNet": "regnety_002",
    "DenseNet": "densenet121",
    "GhostNet": "ghostnet_050",
    "ViT": "vit_tiny_patch16_224",
    "DeiT": "deit_tiny_distilled_patch16_224",
    "Swin": "swin_tiny_patch4_window7_224",
    "EfficientViT (MIT)": "efficientvit_b0",
    "EfficientViT (MSRA)": "efficientvit_m0",
    "MobileViT": "mobilevit_xxs",
    "LeViT": "levit_128s",
}
COLUMNS = (
    "Family",
    "Model",
    "Input",
    "Logit spread",
    "FP32 error",
    "FP16 error",
    "Other sizes",
    "FP16 plan",
)


def random_model(name: str) -> torch.nn.Module:
    """Weights for which every layer matters. A fresh model's output hardly depends on its input."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10, exportable=True)
    for key, parameter in model.named_parameters():
        # Residual branches start switched off, by a zero weight or a tiny layer scale.
        if not key.endswith("bias") and parameter.abs().max() < 1e-3:
            parameter.data.normal_(0, 0.1)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            layer.momentum = 1.0  # so that one batch sets the statistics
    config = model.pretrained_cfg
    preprocessing = Preprocessing(config["input_size"], config["mean"], config["std"])
    inputs = normalise(probe_images(10, *preprocessing.input_size[1:]), preprocessing)
    with torch.no_grad():
        model.train()(torch.tensor(inputs))
    return model


def measure(name: str, folder: Path) -> list[str]:
    exported = edgetta.Bundle.export(random_model(name), folder, precision="fp16")
    assert exported.exported is not None
    values = {item: value.removeprefix("within ") for item, value, _ in exported.exported.rows}
    logits = np.load(folder / "probes.npz")["logits"]
    (plan,) = exported.build(sizes="all").plans
    built = f"{'checked' if plan.checked else 'built'}, {plan.tensorrt}"
    return [
        values["input_size"],
        f"{spread(logits):.2g}",
        values["check"],
        values["check fp16"],
        values["other input sizes"],
        built,
    ]


def main() -> None:
    logging.getLogger("edgetta").setLevel(logging.ERROR)
    CACHE.mkdir(parents=True, exist_ok=True)
    rows, failed = [], []
    for family, name in FAMILIES.items():
        cached = CACHE / f"{name}.json"
        try:
            if not cached.exists():
                with tempfile.TemporaryDirectory() as folder:
                    cached.write_text(json.dumps(measure(name, Path(folder))))
            rows.append([family, f"`{name}`", *json.loads(cached.read_text())])
        except EdgettaError as error:
            failed.append(f"{name}: {error}")
    publish("export.md", "families", table(COLUMNS, rows))
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
