"""The models and data that the accuracy benchmarks share. Bundles are made once and kept."""

import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import edgetta
from edgetta.bundle.manifest import MANIFEST
from edgetta.bundle.read import open_bundle
from edgetta.calibrate.fitter import Fitter
from edgetta.data.folds import deal
from edgetta.data.sets import LabelledSet, open_set
from edgetta.options.calibrate import CalibrateOptions
from edgetta.policy.presets import FIRST, plain_mean
from edgetta.policy.schema import Policy
from edgetta.replay.bank import Bank
from edgetta.replay.metrics import Scores, score
from edgetta.runtime.models import LoadedModels

ROOT = Path(__file__).parent.parent
WORK = ROOT / "benchmarks" / "work"


def data_path(name: str) -> Path:
    if not os.environ.get("EDGETTA_DATA"):
        sys.exit("Set EDGETTA_DATA to the data folder; benchmarks/README.md lists what it holds.")
    return Path(os.environ["EDGETTA_DATA"]) / name


@dataclass(frozen=True)
class Setup:
    name: str
    title: str
    model: str
    splits: str  # a path with {} for train, val or test
    scored: int  # test images
    checkpoint: str | None = None  # its suffix; without one, a head is fitted on `train`

    @property
    def ten_views(self) -> str:
        """Crops harm a model that was trained at the images' own size, so it gets shifts."""
        return "ten-shift" if self.model.startswith(R56) else "ten-crop"


C10, C100 = "cifar10-{}.npz", "cifar100-{}.npz"
R18, R50, R56 = "resnet18.a1_in1k", "resnet50.a1_in1k", f"{ROOT}/export/resnet56.py:cifar"
DINO = "hf:facebook/dinov2-small"
PLAIN_HEAD: dict[str, Any] = {"crop_mode": "center", "head": "plain"}
"""For `finetune`, where a benchmark is about something else: the model as it was published."""
SETUPS = {
    setup.name: setup
    for setup in [
        Setup("resnet18", "ResNet-18, CIFAR-100", R18, C100, 3000),
        Setup("resnet18-aid", "ResNet-18, AID", R18, "aid/{}", 1500, "safetensors"),
        Setup("resnet56-cifar10", "ResNet-56, CIFAR-10", f"{R56}10", C10, 3000, "th"),
        Setup("resnet56-cifar100", "ResNet-56, CIFAR-100", f"{R56}100", C100, 3000, "safetensors"),
    ]
}
FULL_SIZE, TINY = list(SETUPS.values())[:2], list(SETUPS.values())[2:]
SOME = np.arange(1000)
"""The test images that are scored where a method runs many views on each."""


def bundle_path(setup: Setup) -> Path:
    folder = WORK / setup.name
    if (folder / MANIFEST).exists():
        return folder
    if setup.checkpoint:
        val = data_path(setup.splits.format("val"))
        labels = (
            sorted(path.name for path in val.iterdir()) if val.is_dir() else np.load(val)["classes"]
        )
        weights = data_path(f"{setup.name}.{setup.checkpoint}")
        return edgetta.Bundle.export(setup.model, folder, checkpoint=weights, labels=labels).path
    checkpoint = WORK / f"{setup.name}.safetensors"
    if not checkpoint.exists():
        train = data_path(setup.splits.format("train"))
        edgetta.finetune(setup.model, train, checkpoint, **PLAIN_HEAD)
    return edgetta.Bundle.export(setup.model, folder, checkpoint=checkpoint).path


def first_images(archive: Path, count: int) -> dict[str, np.ndarray]:
    whole = dict(np.load(archive))
    return whole | {key: whole[key][:count] for key in ("images", "labels")}


@cache
def engine(setup: Setup) -> LoadedModels:
    return LoadedModels(open_bundle(bundle_path(setup)), "cpu")


@cache
def images(setup: Setup, split: str) -> LabelledSet:
    data = open_set(data_path(setup.splits.format(split)))
    if split == "test":  # archives are shuffled already; folders come class by class
        folders = "npz" not in setup.splits
        order = np.random.default_rng(0).permutation(len(data)) if folders else np.arange(len(data))
        data = data.subset(order[: setup.scored])
    return data.aligned(engine(setup).bundle.manifest.labels)


@cache
def bank(setup: Setup, split: str) -> Bank:
    return Bank(engine(setup), images(setup, split))


@cache
def fitted(setup: Setup, options: CalibrateOptions) -> Policy:
    """What `edgetta calibrate` fits on the validation images."""
    images = bank(setup, "val")
    return Fitter(options, images)(images.rows)


def scored(on: Bank, policy: Policy, rows: np.ndarray | None = None) -> Scores:
    rows = on.rows if rows is None else rows
    single, decisions = on.replay(plain_mean([FIRST]), rows), on.replay(policy, rows)
    return score(decisions, on.data.labels[rows], single.index, rows)


def calibrated(setup: Setup, budget: float, name: str = "default") -> Path:
    """The set-up's bundle, with a policy of this name fitted to this budget."""
    bundle = edgetta.Bundle(bundle_path(setup))
    if name not in bundle.policies:
        val = data_path(setup.splits.format("val"))
        bundle.calibrate(val, name=name, budget=budget, backend="cpu")
    return bundle.path


def gain(mean: float, interval: tuple[float, float]) -> str:
    return f"{100 * mean:+.2f} ({100 * interval[0]:+.2f} to {100 * interval[1]:+.2f})"


def signs_bundle(name: str = "resnet56-signs") -> edgetta.Bundle:
    folder = WORK / name
    if not folder.exists():
        labels = np.load(data_path("signs-val.npz"))["classes"]
        weights = data_path("resnet56-signs.safetensors")
        edgetta.Bundle.export(
            R56.replace(":cifar", ":signs"), folder, checkpoint=weights, labels=labels
        )
    return edgetta.Bundle(folder)


def aid_bundle() -> edgetta.Bundle:
    """ResNet-18 with every layer fine-tuned on AID."""
    return edgetta.Bundle(bundle_path(SETUPS["resnet18-aid"]))


class Splits(NamedTuple):
    train: LabelledSet
    val: LabelledSet
    test: LabelledSet


@cache
def splits(task: str) -> Splits:
    """For aid, office, tiles, whose groups are kept whole, or cifar100, with 2,000 to train on."""
    if task == "tiles":
        data = open_set(data_path("tiles.csv"))
        part = deal(data.samples, data.labels, [0.4, 0.3, 0.3])
        return Splits(*(data.subset(part == at) for at in range(3)))
    if task == "cifar100":
        counts = zip(Splits._fields, (2000, 1000, SETUPS["resnet18"].scored), strict=True)
        return Splits(*(open_set(first_images(data_path(C100.format(p)), n)) for p, n in counts))
    return Splits(*(open_set(data_path(f"{task}/{part}")) for part in Splits._fields))


def head_on(name: str, model: str, data: Any, **options: Any) -> edgetta.Bundle:
    """A bundle of this name, with the head that `finetune` fits to `data`."""
    if not (WORK / name / MANIFEST).exists():
        head = edgetta.finetune(model, data, WORK / f"{name}.safetensors", **options)
        edgetta.Bundle.export(model, WORK / name, checkpoint=head)
    return edgetta.Bundle(WORK / name)
