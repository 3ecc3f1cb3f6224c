"""What `accepted` and the label are worth: the guarantee, unknown objects, and costs."""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

import edgetta
from benchmarks.gpu import medians
from benchmarks.publish import publish, table
from benchmarks.setups import R18, R50, SETUPS, WORK, aid_bundle, bundle_path, data_path
from edgetta.bench.entries import Entry
from edgetta.bench.foreign import open_foreign_images
from edgetta.bundle.read import open_bundle
from edgetta.data.sets import open_set
from edgetta.host import cpu_name
from edgetta.policy.decide import Decisions
from edgetta.runtime.models import LoadedModels
from edgetta.runtime.timing import synthetic_frame

Images = tuple[list[np.ndarray], list[str]]


def read(name: str, most: int | None = None) -> Images:
    data = open_set(data_path(name))
    rows = range(len(data))[:most]
    return [data.image(row) for row in rows], [data.classes[data.labels[row]] for row in rows]


def renamed(data: Images, names: Mapping[str, str]) -> Images:
    """The images of these classes, under their new names."""
    pairs = [(image, names[label]) for image, label in zip(*data, strict=True) if label in names]
    return [image for image, _ in pairs], [label for _, label in pairs]


def head_on(name: str, data: Images) -> edgetta.Bundle:
    if not (WORK / name).exists():
        head = edgetta.finetune(R18, data, WORK / f"{name}.safetensors", input_size=224)
        edgetta.Bundle.export(R18, WORK / name, checkpoint=head)
    return edgetta.Bundle(WORK / name)


def replayed(bundle: edgetta.Bundle, policy: str, images: Sequence[np.ndarray]) -> Decisions:
    with closing(LoadedModels(open_bundle(bundle), "cpu")) as models:
        return Entry("", models, policy, bundle.labels).replay(open_foreign_images(images), None)


def guarantee(draws: int = 20) -> None:
    bundle = edgetta.Bundle(bundle_path(SETUPS["resnet56-cifar10"]))
    images, labels = read("cifar10-test.npz", 6000)
    truth = np.array([bundle.labels.index(label) for label in labels[:3000]])
    picks = [3000 + np.random.default_rng(seed).permutation(3000)[:1000] for seed in range(draws)]
    sets = [
        read("cifar10-val.npz"),
        *(([images[i] for i in p], [labels[i] for i in p]) for p in picks),
    ]

    def outcome(data: Images, target: float) -> tuple[float, float]:
        try:
            bundle.calibrate(data, target_accuracy=target, name="target", backend="cpu")
        except edgetta.EdgettaError:
            return math.nan, math.nan
        made = replayed(bundle, "target", images[:3000])
        return made.accepted.mean(), (made.index == truth)[made.accepted].mean()

    rows = []
    for target in 0.97, 0.99:
        (coverage, top1), *others = (outcome(data, target) for data in sets)
        given = np.array([pair for pair in others if not math.isnan(pair[0])]).reshape(-1, 2)
        on_val = "refused" if math.isnan(top1) else f"{coverage:.1%} accepted, {top1:.2%} right"
        spread = (
            "{:.1%}, {:.1%}, {:.1%}".format(*np.quantile(given[:, 0], [0, 0.5, 1]))
            if len(given)
            else "-"
        )
        rows.append(
            [
                target,
                on_val,
                draws - len(given),
                f"{np.sum(given[:, 1] >= target)} of {len(given)}" if len(given) else "-",
                spread,
            ]
        )
    header = ["Target", "Calibrated on `val`", "Draws refused", "Draws that held"]
    publish("verdicts.md", "guarantee", table([*header, "Coverage: least, median, most"], rows))


def unknown() -> None:
    aid, cifar = read("aid/test"), read("cifar100-test.npz", 1500)
    photos, classes = read("imagenet-sample")[0], sorted(set(aid[1]))
    kept = {name: name for at, name in enumerate(classes) if at % 3}
    twenty = head_on("aid-20", renamed(read("aid/train"), kept))
    random = np.random.default_rng(0)
    junk = [np.full((240, 320, 3), level, np.uint8) for level in (0, 3, 128, 252, 255)]
    junk += [random.integers(0, 256, (n, n, 3), np.uint8) for n in (32, 64, 150, 224, 480) * 5]
    left_out = [image for image, label in zip(*aid, strict=True) if label not in kept]
    cases = [
        (
            "ResNet-18, AID",
            aid_bundle(),
            read("aid/val"),
            aid,
            {"ImageNet photos": photos, "CIFAR-100": cifar[0]},
        ),
        (
            "ResNet-18 head, CIFAR-100",
            edgetta.Bundle(bundle_path(SETUPS["resnet18"])),
            read("cifar100-val.npz"),
            cifar,
            {"ImageNet photos": photos, "AID": aid[0]},
        ),
        (
            "ResNet-18 head, 20 AID classes",
            twenty,
            renamed(read("aid/val"), kept),
            renamed(aid, kept),
            {"The other 10": left_out},
        ),
    ]
    rows = []
    for title, bundle, val, test, foreign in cases:
        bundle.calibrate(
            val, policy="temperature", reject_unknown=True, name="checked", backend="cpu"
        )
        known, blank = replayed(bundle, "checked", test[0]), replayed(bundle, "checked", junk)
        floor = np.quantile(known.confidence, 1 - known.accepted.mean())
        for name, images in foreign.items():
            made = replayed(bundle, "checked", images)
            shares = ~known.accepted, made.accepted, made.confidence >= floor
            rows.append(
                [
                    title,
                    name,
                    *(f"{x.mean():.1%}" for x in shares),
                    f"{blank.accepted.sum()} of {len(junk)}",
                ]
            )
    header = ["", "Foreign images", "Known rejected", "Foreign accepted", "By confidence alone"]
    publish("verdicts.md", "unknown", table([*header, "Blank or noise accepted"], rows))


class Outcome(NamedTuple):
    """What one policy did on a line's test images."""

    missed: int
    alarms: int
    cost: float
    blurred_as_ok: float  # the share of blurred defects that were accepted as ok
    rejected: tuple[float, float]  # shares of the ok images and of the defects


def run_line(name: str, defect: str, seed: int) -> list[Outcome]:
    """One pass, plain `calibrate` and `--cost`, where six scenes drawn by `seed` stand for ok."""
    train, val, test = (read(f"aid/{split}") for split in ("train", "val", "test"))
    others = sorted(set(test[1]) - {defect})
    good = sorted(np.random.default_rng(seed).permutation(others)[:6].tolist())
    names = dict.fromkeys(good, "ok") | {defect: "defect"}
    fine, faulty = renamed(train, dict.fromkeys(good, "ok")), renamed(train, {defect: "defect"})
    bundle = head_on(name, (fine[0] + faulty[0][:17], fine[1] + faulty[1][:17]))
    bundle.calibrate(renamed(val, names), name="plain", backend="cpu")
    bundle.calibrate(renamed(val, names), cost={"defect": 20}, reject_unknown=True, backend="cpu")
    images, labels = renamed(test, names)
    bad, ok = np.array(labels) == "defect", bundle.labels.index("ok")
    blurred = [
        np.asarray(Image.fromarray(images[at]).filter(ImageFilter.GaussianBlur(4)))
        for at in np.flatnonzero(bad)
    ]

    def outcome(policy: str) -> Outcome:
        made, soft = replayed(bundle, policy, images), replayed(bundle, policy, blurred)
        missed, alarms = int(np.sum(made.index[bad] == ok)), int(np.sum(made.index[~bad] != ok))
        return Outcome(
            missed,
            alarms,
            (20 * missed + alarms) / len(images),
            float(np.mean(soft.accepted & (soft.index == ok))),
            (float(np.mean(~made.accepted[~bad])), float(np.mean(~made.accepted[bad]))),
        )

    return [outcome(policy) for policy in ("single", "plain", "default")]


def line() -> None:
    """Viaduct against three sets of scenes, and then every third scene in its place."""
    scenes = sorted(path.name for path in data_path("aid/test").iterdir())
    lines = [(f"line-{seed}", "Viaduct", seed) for seed in range(3)]
    lines += [(f"line-{name}", name, 3 + at) for at, name in enumerate(scenes[::3])]
    found = [(defect, run_line(name, defect, seed)) for name, defect, seed in lines]
    means = [
        Outcome(*(np.mean(values, axis=0) for values in zip(*column, strict=True)))
        for column in zip(*(outcomes for _, outcomes in found), strict=True)
    ]
    rows = []
    for title, outcomes in [*found, ("**Mean**", means)]:
        one, plain, costed = outcomes
        cells = (
            (f"{x.missed:.3g}", f"{x.alarms:.3g}", f"{x.cost:.3f}", f"{x.blurred_as_ok:.0%}")
            for x in outcomes
        )
        rows.append(
            [
                title,
                *map(" → ".join, zip(*cells, strict=True)),
                ", ".join(f"{costed.cost / x.cost:.0%}" if x.cost else "-" for x in (one, plain)),
                ", ".join(f"{share:.0%}" for share in costed.rejected),
            ]
        )
    header = ["The defect", "Missed, of 50", "False alarms, of 300", "Mean cost"]
    header += ["Blurred defects accepted as ok", "Cost, of one pass's and of plain's"]
    publish("verdicts.md", "line", table([*header, "Rejected: ok, defects"], rows))


def overhead() -> None:
    folder, frame = WORK / "resnet50-checked", synthetic_frame()
    if not folder.exists():
        data = data_path("imagenet-sample")
        edgetta.Bundle.export(R50, folder).calibrate(
            data, policy="temperature", reject_unknown=True
        )
    with closing(LoadedModels(open_bundle(folder), "cpu")) as models:
        calls = (
            partial(edgetta.Classifier(models, name).predict, frame) for name in ("single", None)
        )
        off, on = medians(300, *calls)
    figure = f"{off:.1f} ms without the checks and {on:.1f} with them: {on / off - 1:+.1%}"
    publish(
        "verdicts.md",
        "overhead",
        f"A ResNet-50 pass from a 720p frame takes {figure} ({cpu_name()}).",
    )


if __name__ == "__main__":
    for part in (guarantee, unknown, line, overhead):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
