"""Scoring and timing a bundle's policies, or two bundles against each other."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from edgetta import __version__
from edgetta.bench.boxes import Scene, mosaic, random_boxes
from edgetta.bench.corrupt import corrupted
from edgetta.bench.entries import Entry, list_entries
from edgetta.bench.foreign import open_foreign_images, score_foreign
from edgetta.bench.result import BenchResult, HeatMap, PolicyResult
from edgetta.bench.timing import LiveRun, as_decisions, run_live, time_stages
from edgetta.bundle.flags import cost_flags
from edgetta.bundle.manifest import DEFAULT_POLICY
from edgetta.data.sets import LabelledSet, open_set
from edgetta.imaging.boxes import Regions
from edgetta.imaging.frames import describe_array
from edgetta.imaging.views import CropMode
from edgetta.options.bench import BenchOptions
from edgetta.policy.answers import Decisions
from edgetta.policy.schema import SECOND
from edgetta.progress import progress
from edgetta.replay.leakage import seen_before
from edgetta.replay.metrics import Scores, mean_cost, score
from edgetta.runtime.classifier import Classifier
from edgetta.runtime.explaining import explain
from edgetta.runtime.models import LoadedModels
from edgetta.runtime.timing import synthetic_frame
from edgetta.text import get_logger

log = get_logger(__name__)

_TIMED_FRAMES = 300
_HEAT_MAP_SIDE = 256  # at most
_USUAL_POLICIES = ("tta-4", "ten-crop", DEFAULT_POLICY)


def bench(bundles: Sequence[LoadedModels], options: BenchOptions) -> BenchResult:
    """Gains are measured against the first entry: one pass, or the first of two bundles."""
    entries = list_entries(
        bundles, options.policy or (_USUAL_POLICIES if len(bundles) == 1 else ())
    )
    labels, pixel_range = bundles[0].bundle.manifest.labels, bundles[0].bundle.manifest.pixel_range
    classifiers = {
        e.name: Classifier(e.models, e.policy_name, options.deadline_ms) for e in entries
    }
    notes = []
    if any(entry.policy_name == DEFAULT_POLICY and not entry.fitted for entry in entries):
        notes.append("The default policy is one pass until `edgetta calibrate` has run.")
    images = None if options.data is None else open_images(entries, options, notes)
    foreign = None if options.unknown is None else open_foreign_images(options.unknown, pixel_range)
    # A deadline's effect depends on the clock, so then every image runs live and is not replayed.
    scored_live = images is not None and options.deadline_ms is not None and not options.boxes
    fits = {entry.name: entry.fit_for(images, options.fit) for entry in entries}
    runs = run_live(classifiers, _scenes(images, options.boxes, scored_live), scored_live, fits)
    results = [_timed(entry, runs[entry.name], options.deadline_ms) for entry in entries]
    timed, stages = len(results[0].milliseconds), []
    if images is None:
        frame = synthetic_frame()
        stages = [t for e in entries for t in time_stages(e.models, e.name, e.policy, frame)]
        notes.append(
            "No --data: times are for a synthetic 1280x720 frame, and accuracy is not measured. "
            "Real frames decide how often each stage runs."
        )
    else:
        made = [
            e.relabelled(as_decisions(runs[e.name].predictions))
            if scored_live
            else e.replay(images, options.fit)
            for e in entries
        ]
        results = _scored(entries, results, made, images)
        how = "with no deadline" if options.boxes else f"timed on {timed} of them, one at a time"
        notes.append(f"Scored on {len(images)} images; {how}.")
        notes += [
            f"Policy {entry.name!r} expects the classes in the shares of its --class-share. If "
            "these images have others, its accuracy and its confidence look worse than in use."
            for entry in entries
            if entry.policy.priors
        ]
        if images.unreadable:
            notes.append(f"{len(images.unreadable)} unreadable images were left out.")
    if foreign is not None:
        results = [
            replace(row, foreign=score_foreign(entry, foreign, row.decisions, options.fit))
            for entry, row in zip(entries, results, strict=True)
        ]
        notes.append(
            f"There are {len(foreign)} foreign images. 'By confidence alone' is what a "
            "threshold on confidence would accept of them, if it gave up as many known images as "
            "the policy does, or else 5%."
        )
    if options.boxes:
        notes.append(f"Times are for a whole call of {options.boxes} boxes, over {timed} calls.")
    if options.deadline_ms is not None:
        notes.append(f"Every call had a deadline of {options.deadline_ms:g} ms.")
    defaults = [at for at, entry in enumerate(entries) if entry.policy_name == DEFAULT_POLICY]
    lead = entries[lead_index := (defaults or [-1])[-1]]
    result = BenchResult(
        bundle=" and ".join(models.bundle.path.resolve().name for models in bundles),
        labels=labels,
        system=describe_system(bundles[0]),
        notes=tuple(notes),
        policies=tuple(results),
        stages=tuple(stages),
        data=images,
        deadline_ms=options.deadline_ms,
        lead_index=lead_index,
        watched=tuple(
            labels.index(lead.models.bundle.manifest.labels[at]) for at in lead.policy.watched
        ),
        costs=lead.costs,
    )
    if options.report:
        return replace(result, heat_maps=_heat_maps(result, lead, fits[lead.name]))
    return result


def _heat_maps(result: BenchResult, lead: Entry, fit: CropMode | None) -> dict[int, HeatMap]:
    """For the worst mistakes: the evidence for the label given, or for a class that was missed."""
    images, made, found = result.data, result.lead.decisions, {}
    if images is None or made is None:
        return {}
    rows = [row for _, some, _ in result.worst_mistakes() for row in some.tolist()]
    with progress("Making heat maps", len(rows)) as advance:
        for row in rows:
            truth = int(images.labels[row])
            label = truth if truth in result.watched else int(made.index[row])
            regions = Regions([describe_array(images.image(row))], None, fit)
            index = lead.models.bundle.manifest.labels.index(result.labels[label])
            heat = Image.fromarray(explain(lead.models, lead.policy, regions, index))
            heat.thumbnail((_HEAT_MAP_SIDE, _HEAT_MAP_SIDE), Image.Resampling.BILINEAR)
            found[row] = HeatMap(label, np.asarray(heat))
            advance(1)
    return found


def describe_system(engine: LoadedModels) -> dict[str, str]:
    return {
        "backend": engine.main.name,
        "precision": engine.main.precision,
        **engine.main.details,
        "edgetta": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
    }


def open_images(entries: list[Entry], options: BenchOptions, notes: list[str]) -> LabelledSet:
    manifest = entries[0].models.bundle.manifest
    images = open_set(options.data, manifest.pixel_range, "test", options.split)
    images = images.aligned(manifest.labels, manifest.aliases)
    uses = [
        (models.bundle, models.bundle.manifest.training_images, "to train the model")
        for models in dict.fromkeys(entry.models for entry in entries)
    ]
    uses += [(bundle, bundle.manifest.taught_images, "to teach it") for bundle, _, _ in uses]
    uses += [
        (models.bundle, models.models[SECOND][1].training_images, "to train the second model")
        for models in dict.fromkeys(e.models for e in entries if SECOND in e.policy.models)
    ]
    uses += [
        (entry.models.bundle, entry.fitted.images, f"to calibrate policy {entry.name!r}")
        for entry in entries
        if entry.fitted
    ]
    for bundle, digests, use in uses:
        if count := seen_before(bundle, digests, images).sum():
            notes.append(  # so that it stays with the figures, in the report and the JSON too
                f"{count} of these {len(images)} images were used {use}, so the figures are too "
                "good. Use images that were held out."
            )
            log.warning("%s", notes[-1])
    if not options.corrupt:
        return images
    notes.append(f"Images have {options.corrupt} at severity {options.severity}.")
    return corrupted(images, options.corrupt, options.severity)


def _scenes(
    images: LabelledSet | None, boxes: int | None, every_image: bool
) -> list[Callable[[], Scene]]:
    seeds, frame = range(_TIMED_FRAMES), synthetic_frame()
    if images is None:
        return [
            partial(random_boxes, frame, boxes, s) if boxes else partial(Scene, frame)
            for s in seeds
        ]
    if boxes:
        return [partial(mosaic, images, boxes, seed) for seed in seeds]

    def read(row: int) -> Scene:
        return Scene(images.image(row))

    rows = np.arange(len(images))
    rows = rows if every_image else np.random.default_rng(0).permutation(rows)[:_TIMED_FRAMES]
    return [partial(read, row) for row in rows.tolist()]


def _timed(entry: Entry, run: LiveRun, deadline_ms: float | None) -> PolicyResult:
    times = np.array(run.milliseconds)
    late = 0 if deadline_ms is None else int(np.sum(times > deadline_ms))
    answered = float(np.mean(run.boxes_answered)) if run.boxes_answered else None
    return PolicyResult(entry.name, entry.policy, times, late, boxes_answered=answered)


def _scored(
    entries: list[Entry], timed: list[PolicyResult], made: list[Decisions], images: LabelledSet
) -> list[PolicyResult]:
    """Every column is priced with each policy's costs, so that adding one changes no other."""
    samples, results = images.samples, []
    all_costs = list(dict.fromkeys(entry.costs for entry in entries if entry.costs))
    for entry, row, decisions in zip(entries, timed, made, strict=True):
        own_costs = entry.costs or next(iter(all_costs), ())
        scores = score(decisions, images.labels, made[0].index, samples, entry.judges, own_costs)
        priced = {
            " ".join(cost_flags(images.classes, costs)): mean_cost(decisions, images.labels, costs)
            for costs in all_costs
        }
        results.append(replace(row, decisions=decisions, scores=scores, mean_costs=priced))
        warn_of_broken_promise(entry, scores, decisions, images.labels)
    return results


def warn_of_broken_promise(
    entry: Entry, scores: Scores, made: Decisions, truth: np.ndarray
) -> None:
    policy, names, broken = entry.policy, entry.models.bundle.manifest.labels, []
    target, reached = policy.target_accuracy, scores.accepted_top1
    if target and reached is not None and reached < target:
        broken.append(f"{reached:.2%} of its accepted answers are right, not {100 * target:g}%")
    watched = [entry.labels.index(names[label]) for label in policy.watched]
    passed = made.accepted & ~np.isin(made.index, watched)
    for label, rate in policy.max_miss.items():
        own = truth == entry.labels.index(names[label])
        if (missed := passed[own].sum()) > rate * own.sum():
            share = f"{missed} of {own.sum()} images of {names[label]!r}"
            broken.append(f"it passes {share}, over {100 * rate:g}%")
    for each in broken:
        log.warning(
            "Policy %r misses its target: %s. Unless these images are few, they differ from its "
            "calibration images.",
            *(entry.name, each),
        )
