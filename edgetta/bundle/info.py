"""What a bundle holds, for people and for `--json`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from edgetta.bundle.flags import calibrate_command
from edgetta.bundle.manifest import DEFAULT_POLICY, Fitted, Model, Plan
from edgetta.bundle.read import StoredBundle
from edgetta.imaging.views import size_name
from edgetta.policy.schema import SECOND
from edgetta.policy.words import HOW_TO_CONFIRM, describe_policy, describe_preprocessing
from edgetta.results import Block, Grid, Result
from edgetta.text import some


@dataclass(frozen=True, repr=False)
class BundleInfo(Result):
    bundle: StoredBundle
    only_policies: bool = False

    def blocks(self) -> list[Block]:
        manifest = self.bundle.manifest
        policies: list[Block] = [
            f"Policy {name!r}: {_in_words(fitted, manifest.labels)}"
            for name, fitted in manifest.policies.items()
        ]
        policies += [
            f"Policy {name!r} was fitted to an earlier model, and does not load. "
            f"Run: {calibrate_command(self.bundle, name)}"
            for name in manifest.outdated_policies
        ]
        if DEFAULT_POLICY not in (*manifest.policies, *manifest.outdated_policies):
            policies.append(
                "There is no default policy, so name one of these, or choose it with --default."
                if manifest.policies
                else "With no default policy, a frame gets one pass. Run `edgetta calibrate`."
            )
        if manifest.unconfirmed:
            policies.append(
                f"No lesson has confirmed {some(manifest.unconfirmed_labels)}, so its answers "
                f"are not accepted. {HOW_TO_CONFIRM}"
            )
        if self.only_policies:
            return [f"{self.bundle.path} is at version {manifest.version}.", *policies]
        model, settings, depth = manifest.main, manifest.main.preprocessing, manifest.pixel_range
        rows = [
            ("model", model.source),
            ("format", str(manifest.format_version)),
            (
                "version",
                f"{manifest.version}, with lessons" if manifest.lessons else str(manifest.version),
            ),
            ("input", describe_preprocessing(settings)),
            ("other input sizes", describe_sizes(model)),
            ("resize filter", settings.interpolation),
            ("mean, std", f"{settings.mean}, {settings.std}"),
            *([("16-bit range", "{} to {}".format(*depth))] if depth else []),
            ("precisions", ", ".join(model.graphs)),
            *(("TensorRT plan", describe_plan(plan)) for plan in model.plans),
            *([] if model.plans else [("TensorRT plan", "none; `edgetta build` makes one")]),
            *self._second_rows(),
            (
                "memory",
                f"{self._weights_mb():.0f} MB of weights; a process needs several times that",
            ),
        ]
        labels = f"{len(manifest.labels)} labels: {some(manifest.labels, 30)}"
        return [Grid(["bundle", str(self.bundle.path)], rows), labels, "", *policies]

    def _second_rows(self) -> list[tuple[str, str]]:
        second = self.bundle.manifest.models.get(SECOND)
        if second is None:
            return []
        return [
            ("second model", f"{second.source}, in {', '.join(second.graphs)}"),
            ("  its input", describe_preprocessing(second.preprocessing)),
            *(("  its TensorRT plan", describe_plan(plan)) for plan in second.plans),
        ]

    def _weights_mb(self) -> float:
        """The sizes of the graphs that `load` takes by default."""
        models = self.bundle.manifest.models.values()
        paths = (self.bundle.path / model.graphs[model.precision].name for model in models)
        return sum(path.stat().st_size for path in paths if path.exists()) / 1e6

    def fields(self) -> dict[str, Any]:
        manifest = self.bundle.manifest
        return {
            "bundle": str(self.bundle.path),
            "format_version": manifest.format_version,
            "version": manifest.version,
            "taught": manifest.lessons is not None,
            "unconfirmed": manifest.unconfirmed_labels,
            "model": manifest.main.source,
            "second_model": next(
                (m.source for n, m in manifest.models.items() if n == SECOND), None
            ),
            "weights_mb": self._weights_mb(),
            "labels": manifest.labels,
            "preprocessing": msgspec.to_builtins(manifest.main.preprocessing),
            "pixel_range": manifest.pixel_range,
            "other_sizes": manifest.main.other_sizes,
            "precisions": list(manifest.main.graphs),
            "plans": msgspec.to_builtins(manifest.main.plans),
            "outdated_policies": list(manifest.outdated_policies),
            "policies": {
                name: {
                    "description": _in_words(fitted, manifest.labels),
                    "mean_passes": fitted.mean_passes,
                    "precision": fitted.precision,
                    "target_accuracy": fitted.policy.target_accuracy,
                    "max_miss": {
                        manifest.labels[at]: rate for at, rate in fitted.policy.max_miss.items()
                    },
                    "rejects_unknown": fitted.checks is not None,
                }
                for name, fitted in manifest.policies.items()
            },
        }


def describe_sizes(model: Model) -> str:
    if model.other_sizes:
        return ", ".join(map(size_name, model.other_sizes))
    return f"none, since {model.why_one_size or 'an earlier edgetta exported it; export it again'}"


def describe_plan(plan: Plan) -> str:
    state = "checked against the model" if plan.checked else "to be checked when it is loaded"
    sizes = f", also at {', '.join(map(size_name, plan.other_sizes))} px" * bool(plan.other_sizes)
    return f"{plan.precision}, {plan.tensorrt}, for {plan.gpu or 'RTX GPUs'}{sizes}; {state}"


def _in_words(fitted: Fitted, labels: Sequence[str]) -> str:
    cost = f"{fitted.mean_passes:.2f} passes a frame, fitted in {fitted.precision}."
    return (
        f"{cost} {describe_policy(fitted.policy, fitted.stage_shares, bool(fitted.checks), labels)}"
    )
