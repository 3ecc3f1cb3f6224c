"""Putting a fitted policy into its bundle."""

from typing import Any

import numpy as np

from edgetta.bundle.flags import WITHOUT, flags_of, stored_flags
from edgetta.bundle.manifest import File, Fitted, Manifest
from edgetta.bundle.policies import with_policies
from edgetta.bundle.second import copy_of, with_second
from edgetta.bundle.write import add_file, amend, to_npz
from edgetta.calibrate.usual.drift import SAMPLES_OF_A_CLASS, fit_drift, too_few_for_an_alarm
from edgetta.options.calibrate import CalibrateOptions
from edgetta.policy.answers import Decisions
from edgetta.policy.checks import Checks
from edgetta.policy.drift.reference import DriftReference
from edgetta.policy.looks import Look
from edgetta.policy.schema import SECOND, Policy
from edgetta.replay.bank import Bank
from edgetta.replay.examples import Examples, evenly, most_examples, record
from edgetta.text import get_logger

log = get_logger(__name__)


def fitted_fields(
    contents: dict[File, bytes],
    policy: Policy,
    checks: Checks | None,
    drift: DriftReference | None,
    seen: Decisions,
) -> dict[str, Any]:
    """The fields of `Fitted` that `teach` replaces too. Their files are put among `contents`."""
    return {
        "policy": policy,
        "mean_passes": float(seen.passes.mean()),
        "stress_mean": float(seen.stress.mean()),
        "stress_std": float(seen.stress.std()),
        "stage_shares": seen.shares(policy),
        "checks": checks and add_file(contents, "checks-{}.npz", to_npz(vars(checks))),
        "drift": drift and add_file(contents, "drift-{}.npz", to_npz(drift._asdict())),
    }


def save_policy(
    bank: Bank,
    fitted_rows: np.ndarray,
    policy: Policy,
    checks: Checks | None,
    seen: Decisions,
    options: CalibrateOptions,
) -> None:
    """`seen` is what it decided on `fitted_rows`."""
    bundle, name, given_second = bank.engine.bundle, options.name, bool(options.second)
    second, contents = (
        copy_of(*bank.engine.models[SECOND]) if SECOND in policy.models else (None, {})
    )
    used = bank.rows if options.target_accuracy or options.max_miss else fitted_rows
    digests = b"".join(sorted({bank.data.digests[row] for row in used}))
    has_features = [bank.engine.has_features(model) for model in policy.models]
    drift = fit_drift(bank, policy, bank.rows, has_features=has_features[0])
    if not drift and (policy.target_accuracy or policy.max_miss):
        raise too_few_for_an_alarm()
    examples = _examples(bank, policy, fitted_rows, seen) if all(has_features) else None
    fitted = Fitted(
        model_sha256=bundle.manifest.main.graphs["fp32"].sha256,
        precision=bank.engine.main.precision,
        images=add_file(contents, "calibration-{}.bin", digests),
        examples=add_file(contents, "examples-{}.npz", examples.to_bytes()) if examples else None,
        reject_share=options.reject_share,
        wanted_accuracy=options.target_accuracy,
        wanted_max_miss=policy.max_miss,
        class_shares=options.by_class("class_share", bundle.manifest),
        **fitted_fields(contents, policy, checks, drift, seen),
    )
    dropped: dict[str, str] = {}

    def change(manifest: Manifest) -> Manifest:
        had = stored_flags(manifest, name)
        has = flags_of(fitted, manifest.labels) + ("--second",) * given_second
        manifest = with_second(manifest, second, name) if second else manifest
        dropped.update(
            {flag: lack for flag, lack in WITHOUT.items() if flag in had and flag not in has}
        )
        return with_policies(manifest, {**manifest.policies, name: fitted})

    amend(bundle, change, contents)
    if bundle.manifest.lessons:
        log.warning(
            "The lessons are kept, but the drift alarm of policy %r now takes only these images "
            "for usual. If a taught camera is not among them, give it a policy of its own: "
            "calibrate on its images, with --name.",
            name,
        )
    for flag, lack in dropped.items():
        log.warning(
            "The new policy %r drops the old one's %s, so %s. To keep that, give the flag again.",
            *(name, flag, lack),
        )


def _examples(bank: Bank, policy: Policy, fitted_rows: np.ndarray, seen: Decisions) -> Examples:
    """Later looks are kept only where they ran, unless a promise may have to be certified again."""
    models = [bank.engine.models[name][1] for name in policy.models]
    has_promise = bool(policy.target_accuracy or policy.max_miss)
    shares = [1.0] * len(policy.stages) if has_promise else seen.shares(policy)
    mean_looks = np.dot(shares, [len(stage.views) for stage in policy.stages]) + len(models) - 1
    most = most_examples(bank.engine.bundle.manifest, models, mean_looks, SAMPLES_OF_A_CLASS)
    rows = evenly(bank.data.labels, most)
    last, looks = bank.replay(policy, rows).stage, dict[Look, np.ndarray]()
    for at, stage in enumerate(policy.stages):
        ends = [end for end in range(len(policy.stages)) if at in policy.path_to(end)]
        reached = np.isin(last, ends) | has_promise
        for look in stage.looks:
            is_models_first = all(look.model != earlier.model for earlier in looks)
            looks[look] = looks.get(look, False) | reached | is_models_first
    places = {look: np.flatnonzero(mask) for look, mask in looks.items() if mask.any()}
    return record(bank, policy.fit, rows, places, 0, ~np.isin(rows, fitted_rows))
