"""`edgetta teach` from end to end.

The correction is fitted afresh from every lesson so far, and then five times more, each without a
fifth of the images. Those five give each image an answer from a fit that did not see it. The
temperatures, gates and checks are fitted to these answers, and they decide whether it does harm.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from edgetta.bundle.manifest import DEFAULT_POLICY, File, Manifest
from edgetta.bundle.read import StoredBundle
from edgetta.bundle.write import add_file, amend, check_bundle_folder, to_npz
from edgetta.calibrate.saving import fitted_fields
from edgetta.data.folds import FOLDS, deal
from edgetta.data.sets import digests_of
from edgetta.errors import EdgettaError
from edgetta.options.teach import TeachOptions
from edgetta.policy.answers import Decisions
from edgetta.policy.correction import Correction
from edgetta.policy.schema import Policy
from edgetta.progress import progress
from edgetta.replay.examples import evenly
from edgetta.runtime.models import LoadedModels
from edgetta.teach.harm import Comparison, Comparisons, find_false_alarms, find_harm
from edgetta.teach.head_start import head_starts
from edgetta.teach.layer import fit_correction
from edgetta.teach.lesson import Material, check_teachable, gather, most_lessons
from edgetta.teach.notes import RightAndAccepted, notes_on
from edgetta.teach.recording import Logits, Recording, as_set, corrected
from edgetta.teach.refit import (
    Refitted,
    balanced,
    finished,
    with_few_repeats,
    with_new_gates,
    with_saved_leads,
)
from edgetta.teach.result import Lesson

_CAUTIONS = 1, 10, 100  # the penalty's factor at each try
_Version = tuple[Policy, Logits]


class _Replayed(NamedTuple):
    truth: np.ndarray
    before: Decisions
    after: Decisions

    def comparison(self) -> Comparison:
        truth, before, after = self
        return Comparison(truth, before.index == truth, after.index, after.confidence)

    def right_and_accepted(self) -> tuple[float, float]:
        before, after = (
            float(np.mean(made.accepted & (made.index == self.truth)))
            for made in (self.before, self.after)
        )
        return before, after


class _Try(NamedTuple):
    corrections: dict[str, Correction]
    policies: dict[str, Refitted]
    compared: dict[str, Comparisons]  # by policy
    harm: str | None
    unconfirmed: tuple[int, ...]
    acted_on: dict[str, RightAndAccepted]


def teach(engine: LoadedModels, options: TeachOptions) -> Lesson:
    bundle = engine.bundle
    check_bundle_folder(bundle.path)
    check_teachable(bundle)
    material = gather(engine, options)
    best = _best_try(_Teacher(engine, material), set(material.unconfirmed.asked))
    saved = _save(bundle, material, best)
    name = DEFAULT_POLICY if DEFAULT_POLICY in best.compared else next(iter(best.compared))
    new, old, earlier = best.compared[name]
    added = material.labels[len(bundle.manifest.labels) :]
    notes = notes_on(saved, material, name, best.acted_on)
    outcomes = new.outcome(), old.outcome(), earlier and earlier.outcome()
    return Lesson(bundle.path, saved.manifest.version, added, *outcomes, notes)


def _best_try(teacher: "_Teacher", to_confirm: set[int]) -> _Try:
    """Images are kept out of the fit only if they then certify a promise.

    A gentler fit could hide wrong labels, so it must gain, unless it confirms an added class.
    """
    if (held := teacher.rows_to_certify_on()).any():
        found = teacher.learn(_CAUTIONS[0], held)
        policies = [each.policy for each in found.policies.values()]
        if any(policy.target_accuracy or policy.max_miss for policy in policies):
            return found
    harms: list[str | None] = []
    for caution in _CAUTIONS:
        found = teacher.learn(caution, np.zeros_like(held))
        gains = all(new.after.sum() > new.before.sum() for new, _, _ in found.compared.values())
        confirms = to_confirm - set(found.unconfirmed)
        if not found.harm and (gains or confirms or not harms):
            return found
        harms.append(found.harm)
    raise EdgettaError(
        f"This lesson would do harm: {harms[0]}.",
        "Nothing was saved. Check that each image has the right label, and add some ordinary ones "
        "of every class. If that does not help, the last layer cannot learn this alone: run "
        "`edgetta finetune` on the old and the new images.",
    )


class _Teacher:
    def __init__(self, engine: LoadedModels, material: Material) -> None:
        self._manifest, self._material = engine.bundle.manifest, material
        self._examples, self._classes = material.examples, len(material.labels)
        self._data = as_set(self._examples, material.labels)
        self._current = {name: engine.correction(name) for name in self._manifest.models}
        used = {name for each in self._manifest.policies.values() for name in each.policy.models}
        self._used = [name for name in self._current if name in used]

    def rows_to_certify_on(self) -> np.ndarray:
        """Half of each lesson, and the calibration images that a promise's stages did not see."""
        examples, samples = self._examples, self._data.samples
        held = (examples.lesson > 0) & (deal(samples, self._kinds(), [0.5, 0.5]) == 0)
        for name, fitted in self._manifest.policies.items():
            if fitted.wanted_accuracy or fitted.wanted_max_miss:
                held |= self._material.own[name] & examples.unfitted
        held = np.isin(samples, samples[held])
        leaves_some = all((own & ~held).any() for own in self._material.own.values())
        return held & self._material.may_certify & leaves_some

    def learn(self, caution: float, held: np.ndarray) -> _Try:
        """`held` marks the images that are to have no part in any fit."""
        material, lesson = self._material, self._examples.lesson
        fold = np.where(held, FOLDS, deal(self._data.samples, self._kinds(), [1 / FOLDS] * FOLDS))
        corrections, logits = self._out_of_fold(fold, ~held, caution)
        everywhere = [(np.ones_like(held), self._current)]
        current = corrected(self._examples, len(self._manifest.labels), everywhere)
        saved = corrected(self._examples, self._classes, [(np.ones_like(held), corrections)])
        earlier = (lesson > 0) & ~material.is_new
        # The correction that is in use has seen the earlier lessons, which would flatter it.
        without = self._out_of_fold(fold, ~held & ~material.is_new, 1)[1] if earlier.any() else {}
        policies, compared, acted_on = {}, {}, {}
        for name, fitted in self._manifest.policies.items():
            recording = Recording(self._examples, self._data, logits, fitted.policy)
            usable = (material.own[name] | (lesson > 0)) & recording.can_replay()
            rows = balanced(np.flatnonzero(usable & ~held), self._data.labels, lesson)
            policy = with_new_gates(fitted, recording, with_few_repeats(rows, lesson))
            cameras = material.cameras(name)
            tests = self._tests(name, recording, usable, held)
            found = finished(fitted, policy, recording, rows, cameras, lesson, tests)
            final = Recording(self._examples, self._data, saved, fitted.policy)
            old_rows = np.flatnonzero(material.own[name])
            policies[name] = with_saved_leads(found, recording, final, old_rows)
            before, taught = (fitted.policy, current), (policies[name].policy, logits)
            compared[name] = Comparisons(
                self._compare(before, taught, material.is_new),
                self._compare(before, taught, material.own[name]),
                self._compare((taught[0], without), taught, earlier & usable)
                if (earlier & usable).any()
                else None,
            )
            harm = find_harm(compared[name], material.labels, material.unconfirmed.asked)
            if not harm and (policy.costs or policy.priors or taught[0].accept_above is not None):
                new = self._replay(before, taught, material.is_new)
                old = self._replay(before, taught, material.own[name])
                acted_on[name] = RightAndAccepted(
                    new.right_and_accepted(), old.right_and_accepted()
                )
                if policy.watched:
                    watched = list(fitted.wanted_max_miss) or policy.watched
                    harm = find_false_alarms(old.comparison(), watched, bool(taught[0].max_miss))
            if harm:
                return _Try({}, {}, compared, harm, (), {})
        unused = {name: self._as_it_is(name) for name in self._current if name not in self._used}
        unconfirmed = material.unconfirmed.after(each.new for each in compared.values())
        return _Try(corrections | unused, policies, compared, None, unconfirmed, acted_on)

    def _as_it_is(self, name: str) -> Correction:
        """No policy runs this model, so no images are kept for it. It never picks a new class."""
        weight = np.zeros((self._classes, self._manifest.models[name].features), np.float32)
        bias = np.zeros(self._classes, np.float32)
        if current := self._current[name]:
            weight[: len(current.bias)], bias[: len(current.bias)] = current
        return Correction(weight, bias)

    def _out_of_fold(
        self, fold: np.ndarray, allowed: np.ndarray, caution: float
    ) -> tuple[dict[str, Correction], Logits]:
        """The fit to all the allowed images, and each image's logits from one without its fold."""
        parts = []
        with progress("Fitting the last layer", FOLDS + 1) as advance:
            for part in range(FOLDS + 1):
                parts.append((fold == part, self._corrections(allowed & (fold != part), caution)))
                advance(1)
        unseen = corrected(self._examples, self._classes, parts)
        if any(seen.logits.shape[1] < self._classes for seen in self._examples.looks.values()):
            for model in self._used:
                rises = head_starts(self._examples, unseen, model, allowed, caution)
                for _, fitted in parts:
                    fitted[model] = fitted[model]._replace(bias=fitted[model].bias + rises)
            unseen = corrected(self._examples, self._classes, parts)
        return parts[-1][1], unseen

    def _tests(
        self, name: str, recording: Recording, usable: np.ndarray, held: np.ndarray
    ) -> list[list[np.ndarray]]:
        """As `finished` takes them. Every lesson must have every class, and every look."""
        lesson, tests = self._examples.lesson, []
        for number in np.unique(lesson[usable]):
            own = usable & (lesson == number)
            masks = own & ~held, own & held & self._examples.unfitted
            if len(self._material.lacking(number, name)) or not all(map(np.any, masks)):
                return []
            tests.append([np.flatnonzero(mask) for mask in masks])
        return tests if recording.can_replay(exactly=True)[usable].all() else []

    def _kinds(self) -> np.ndarray:
        return self._examples.lesson * self._classes + self._examples.labels

    def _corrections(self, mask: np.ndarray, caution: float) -> dict[str, Correction]:
        examples = self._examples.take(np.flatnonzero(mask))
        return {
            name: fit_correction(examples, name, self._classes, caution, self._current[name])
            for name in self._used
        }

    def _compare(self, old: _Version, new: _Version, mask: np.ndarray) -> Comparison:
        """Costs are left out on both sides, since each moves labels away from the likeliest."""
        old, new = ((_without_costs(policy), logits) for policy, logits in (old, new))
        return self._replay(old, new, mask).comparison()

    def _replay(self, old: _Version, new: _Version, mask: np.ndarray) -> _Replayed:
        rows = np.flatnonzero(mask)
        before, after = (
            Recording(self._examples, self._data, logits, policy).replay(policy, rows)
            for policy, logits in (old, new)
        )
        return _Replayed(self._data.labels[rows], before, after)


def _without_costs(policy: Policy) -> Policy:
    return replace(policy, costs=(), gate_costs=policy.stress_costs, priors=())


def _save(bundle: StoredBundle, material: Material, found: _Try) -> StoredBundle:
    old, examples, contents = bundle.manifest, material.examples, dict[File, bytes]()
    lessons = examples.take(np.flatnonzero(examples.lesson > 0))
    kinds = lessons.lesson * len(material.labels) + lessons.labels
    kept = lessons.take(evenly(kinds, most_lessons(old, len(lessons.looks))))
    digests = digests_of(lessons.digests.tobytes())
    digests |= digests_of(bundle.read(old.taught_images)) if old.taught_images else set()
    corrections = {
        name: add_file(contents, "correction-{}.npz", to_npz(correction._asdict()))
        for name, correction in found.corrections.items()
    }
    policies = {
        name: replace(old.policies[name], **fitted_fields(contents, *each))
        for name, each in found.policies.items()
    }
    lessons_file = add_file(contents, "lessons-{}.npz", kept.to_bytes())
    digests_file = add_file(contents, "taught-images-{}.bin", b"".join(sorted(digests)))

    def change(manifest: Manifest) -> Manifest:
        if manifest.policies != old.policies:
            raise EdgettaError(
                f"The policies of {bundle.path} were changed meanwhile.", "Run this command again."
            )
        outputs = old.first_added % len(material.labels)  # 0 if none is added
        models = {
            name: replace(model, correction=corrections[name], outputs=outputs)
            for name, model in manifest.models.items()
        }
        return replace(
            manifest,
            labels=material.labels,
            aliases=material.aliases,
            models=models,
            policies=policies,
            lessons=lessons_file,
            taught_images=digests_file,
            unconfirmed=found.unconfirmed,
        )

    return amend(bundle, change, contents)
