"""Two models in one policy, against each of them alone."""

import shutil
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import edgetta
from benchmarks.latency_cap import run
from benchmarks.publish import DOCS, publish, table
from benchmarks.resources import command
from benchmarks.setups import DINO, R18, WORK, aid_bundle, data_path, gain, head_on, splits
from edgetta.backends.cpu import cpu_session
from edgetta.bench.figures import accuracy_against_cost
from edgetta.bundle.read import open_bundle
from edgetta.bundle.second import open_second
from edgetta.calibrate.fitter import Fitter
from edgetta.data.sets import LabelledSet
from edgetta.host import cpu_name
from edgetta.options.calibrate import CalibrateOptions
from edgetta.policy.answers import Decisions
from edgetta.policy.looks import Network
from edgetta.policy.presets import FIRST, FIXED_VIEWS, plain_mean
from edgetta.policy.schema import SECOND, Policy
from edgetta.replay.bank import Bank
from edgetta.replay.metrics import mean_interval, score
from edgetta.runtime.models import LoadedModels

HEADER = ["Top-1 %", "Passes", "ECE %"]


class Outcome(NamedTuple):
    policy: Policy
    answers: Decisions


class Trial:
    """Policies for one model or two, fitted on `val` and scored on `test`."""

    def __init__(self, task: str, main: edgetta.Bundle, second: edgetta.Bundle | None = None):
        self._second, models = second, LoadedModels(open_bundle(main), "cpu")
        if second:
            models.borrow(SECOND, *open_second(models.bundle, second.path))
        parts = splits(task)
        self._val, self._test = (Bank(models, each.aligned(main.labels)) for each in parts[1:])
        self.data = self._test.data

    def fixed(self, policy: Policy) -> Outcome:
        return Outcome(policy, self._test.replay(policy))

    def fitted(self, budget: float) -> Outcome:
        return self.fixed(self._fitter(budget)(self._val.rows))

    @property
    def second_cost(self) -> float:
        return self._fitter(1.5).problem.passes[Network(SECOND)]

    def _fitter(self, budget: float) -> Fitter:
        return Fitter(CalibrateOptions(None, budget=budget, second=self._second), self._val)


def cells(outcome: Outcome, data: LabelledSet, scale: float = 1.0) -> list[str]:
    found = score(outcome.answers, data.labels, outcome.answers.index, data.samples)
    return [f"{100 * found.top1:.2f}", f"{scale * found.passes:.2f}", f"{100 * found.ece:.1f}"]


def top1(outcome: Outcome, data: LabelledSet) -> float:
    return float(np.mean(outcome.answers.index == data.labels))


def paired(outcome: Outcome, other: Outcome, data: LabelledSet) -> str:
    right, others = (each.answers.index == data.labels for each in (outcome, other))
    change = right.astype(float) - others
    return gain(change.mean(), mean_interval(change, data.samples))


def dino(task: str, size: int = 154) -> edgetta.Bundle:
    return head_on(f"{task}-dinov2-{size}", DINO, splits(task).train, input_size=size)


def resnet(task: str) -> edgetta.Bundle:
    return head_on(f"{task}-resnet18", R18, splits(task).train)


def aid() -> None:
    alone, both = Trial("aid", aid_bundle()), Trial("aid", aid_bundle(), dino("aid"))
    data, budgets = alone.data, (1.0, 1.25, 1.5, 2.0)
    one = alone.fixed(plain_mean([FIRST]))
    second = both.fixed(plain_mean([FIRST], model=SECOND))
    second.answers.passes[:] = both.second_cost
    found = [
        ("One pass", "", one),
        ("Ten-crop", "", alone.fixed(plain_mean(FIXED_VIEWS["ten-crop"]))),
        ("DINOv2-S alone", "", second),
        *(("edgetta, one model", f", budget {b:g}", alone.fitted(b)) for b in (1.0, 1.5)),
        *(("edgetta, both models", f", budget {b:g}", both.fitted(b)) for b in budgets),
    ]
    rows = [
        [name + budget, *cells(each, data), paired(each, one, data) * (each is not one)]
        for name, budget, each in found
    ]
    publish("second-model.md", "aid", table(["", *HEADER, "Gain over one pass"], rows))
    points = [(name, each.answers.passes.mean(), top1(each, data)) for name, _, each in found]
    title = "ResNet-18 and DINOv2-S on aerial scenes (AID)"
    chart = accuracy_against_cost(points, highlight=["edgetta, both models"], title=title)
    chart.savefig(DOCS / "second-model.png", dpi=110)


def small_first() -> None:
    both = Trial("aid", dino("aid", 224), aid_bundle())
    one, rows = both.fixed(plain_mean([FIRST])), []
    rows.append(["One pass of DINOv2-S", *cells(one, both.data), ""])
    for budget in 0.5, 1.0:
        found = both.fitted(budget)
        figures = *cells(found, both.data), paired(found, one, both.data)
        rows.append([f"Both models, budget {budget:g}", *figures])
    publish("second-model.md", "small-first", table(["", *HEADER, "Gain over one pass"], rows))


def against_each_alone(task: str, title: str) -> None:
    """Each model alone gets the same budget as the pair, in passes of the ResNet."""
    main, second = resnet(task), dino(task)
    both, alone = Trial(task, main, second), (Trial(task, main), Trial(task, second))
    data, cost, rows = both.data, both.second_cost, []
    for budget in 1.0, 1.5, 3.0:
        pair, each = both.fitted(budget), [alone[0].fitted(budget)]
        figures = [cells(each[0], data)]
        try:
            each.append(alone[1].fitted(budget / cost))
            figures.append(cells(each[1], data, cost))
        except edgetta.EdgettaError:  # its cheapest look is over the budget
            figures.append([])
        figures.append(cells(pair, data))
        shown = ["{} ({})".format(*cell) if cell else "Too dear" for cell in figures]
        better = max(each, key=lambda outcome: top1(outcome, data))
        rows.append([f"Budget {budget:g}", *shown, paired(pair, better, data)])
    names = ["ResNet-18", "DINOv2-S", "Both", "Both, over the better one"]
    publish("second-model.md", task, table([f"{title}: top-1 % (passes)", *names], rows))


def cifar100() -> None:
    against_each_alone("cifar100", "CIFAR-100")


def office() -> None:
    against_each_alone("office", "Office")


def tiles() -> None:
    against_each_alone("tiles", "Tiles")


def useless() -> None:
    main, train = resnet("cifar100"), splits("cifar100").train.subset(range(1000))
    shuffled = replace(train, labels=np.random.default_rng(0).permutation(train.labels))
    guesser = head_on("cifar100-shuffled", R18, shuffled, input_size=96)
    alone, rows = Trial("cifar100", main), []
    own = alone.fitted(1.5)
    for title, second in ("A head fitted to shuffled labels", guesser), ("A copy of it", main):
        found = Trial("cifar100", main, second).fitted(1.5)
        is_same = "Yes" if found.policy == own.policy else "No"
        rows.append([title, *cells(found, alone.data)[:2], is_same])
    header = ["Second model for ResNet-18, CIFAR-100", *HEADER[:2], "The same policy as with none"]
    publish("second-model.md", "useless", table(header, rows))


def calibrated_pair() -> edgetta.Bundle:
    folder = WORK / "aid-pair"
    if not folder.exists():
        shutil.copytree(aid_bundle(), folder)
        edgetta.Bundle(folder).calibrate(data_path("aid/val"), second=dino("aid"), backend="cpu")
    return edgetta.Bundle(folder)


def timing(frames: int = 1500) -> None:
    """The pair and one pass take turns, so that a slow spell falls on both."""
    bundle, data = calibrated_pair(), splits("aid").test
    images = [data.image(row) for row in np.random.default_rng(0).permutation(len(data))[:frames]]
    with bundle.load("cpu") as pair, bundle.load("cpu", policy="single") as single:
        turns = [[run(each, [image], None)[:, 0] for each in (pair, single)] for image in images]
        (elapsed, passes), (one, _) = np.transpose(turns, (1, 2, 0))
        implied, rows = passes.mean() * one.mean(), []
        rows.append(("One pass of ResNet-18", f"{one.mean():.1f} ms"))
        ratio = f"{elapsed.mean() / implied:.2f} times what its {passes.mean():.2f} passes imply"
        rows.append(("The pair, on average", f"{elapsed.mean():.1f} ms: {ratio}"))
        worst = f"{np.percentile(elapsed, 99):.0f} ms; the dearest frame took {passes.max():.1f}"
        rows.append(("The pair, 99th percentile", f"{worst} passes"))
    deadline = 4 * float(np.median(one))
    with bundle.load("cpu", deadline_ms=deadline) as pair:
        elapsed, passes = run(pair, images * 2, None)
    extra = passes > passes.min()
    late = f"{np.sum(extra & (elapsed > deadline))} of {len(elapsed):,} frames were late"
    figure = f"{late} after an extra look; {extra.mean():.0%} had one"
    rows.append((f"Under a deadline of {deadline:.0f} ms", figure))
    photo = data_path("aid/test") / data.names[0]
    peaks = [command("predict", "--engine", each.path, photo)[1] for each in (aid_bundle(), bundle)]
    rows.append(("Peak memory: one model, and both", "{:.0f} and {:.0f} MiB".format(*peaks)))
    publish("second-model.md", "timing", table([cpu_name(), "Measured"], rows))


def calibration_time() -> None:
    seconds = []
    main, second = aid_bundle().path, dino("aid").path
    for source, flags in (main, ()), (second, ()), (main, ("--second", second)):
        with tempfile.TemporaryDirectory() as name:
            copy = shutil.copytree(source, Path(name, "bundle"))
            words = "calibrate", "--engine", copy, "--data", data_path("aid/val"), *flags
            seconds.append(command(*words, EDGETTA_CACHE=name)[0])
    text = (
        "With nothing cached, `calibrate` on 600 images takes {:.0f} s for the ResNet, {:.0f} s "
        "for DINOv2-S, and {:.0f} s for the pair ({})."
    )
    publish("second-model.md", "calibration-time", text.format(*seconds, cpu_name()))


def packaged(frames: int = 1000) -> None:
    bundle, data = calibrated_pair(), splits("aid").test
    data = data.subset(np.random.default_rng(0).permutation(len(data))[:frames])
    with closing(LoadedModels(open_bundle(bundle), "cpu")) as models:
        wanted = Bank(models, data).replay(models.policy(None)[0]).index
    with tempfile.TemporaryDirectory() as name:
        session = cpu_session(bundle.package(Path(name, "pair.onnx"), frame_size=150).path)
        found = [
            session.run(["index"], {"frame": data.image(at)[None]})[0][0] for at in range(frames)
        ]
    text = f"A packaged pair gives the runtime's label on {np.sum(found == wanted):,} of {frames:,}"
    publish("second-model.md", "packaged", f"{text} test images.")


if __name__ == "__main__":
    accuracy = aid, small_first, cifar100, office, tiles, useless
    for part in (*accuracy, timing, calibration_time, packaged):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
