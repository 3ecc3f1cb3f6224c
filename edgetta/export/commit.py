"""Putting an exported model into a bundle, keeping only what still holds for it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from edgetta.bundle.manifest import MANIFEST, File, Manifest
from edgetta.bundle.policies import with_outdated, with_policies
from edgetta.bundle.read import open_bundle, pending_path
from edgetta.bundle.write import check_bundle_folder, update
from edgetta.errors import EdgettaError
from edgetta.files import sha256_of
from edgetta.imaging.filters import with_pass_order
from edgetta.policy.schema import MAIN
from edgetta.text import get_logger

log = get_logger(__name__)


def check_destination(folder: Path, overwrite: bool) -> None:
    """Fail now, not after the work, if exporting into `folder` would lose someone's file."""
    check_bundle_folder(folder)
    if (folder / MANIFEST).exists() and not overwrite:
        old = open_bundle(folder).manifest
        _check_unchanged(folder, old, old.files)


def commit(
    folder: Path, new: Manifest, contents: Mapping[File, bytes], overwrite: bool = False
) -> None:
    dropped: list[str] = []

    def change(old: Manifest | None) -> Manifest:
        if old is None:
            return new
        if not overwrite:
            _check_unchanged(folder, old, [*old.files, *contents])
        merged = with_outdated(old, _carry_over(old, new))
        dropped[:] = _losses(old, merged)
        return merged

    update(folder, change, contents, overwrite=overwrite)
    for loss in dropped:
        log.warning("The model in %s changed, so %s.", folder, loss)


def _check_unchanged(folder: Path, old: Manifest, files: Iterable[File]) -> None:
    """The rule of `edgetta.outputs`, where the manifest is the record of what edgetta wrote."""
    written = {file.name: file for file in old.files}
    for name in {file.name for file in files}:
        path, file = folder / name, written.get(name)
        if not path.is_file() or (file and pending_path(folder, file).exists()):
            continue  # a pending file is from a command that was stopped before it tidied up
        if file is None or sha256_of(path) != file.sha256:
            raise EdgettaError(
                f"{path} is left alone: edgetta did not write it, or it has been changed since.",
                "Move it out of the bundle, choose another folder, or give --overwrite.",
            )


def _carry_over(old: Manifest, new: Manifest) -> Manifest:
    before, after = old.main, new.main
    same = {name for name, file in after.graphs.items() if before.graphs.get(name) == file}
    plans = tuple(plan for plan in before.plans if {"fp32", plan.precision} <= same)
    if before.int8_fp16 != after.int8_fp16 and before.int8_fp16:
        plans = tuple(plan for plan in plans if plan.onnx_sha256 != before.int8_fp16.sha256)
    models = {MAIN: replace(after, plans=plans)}
    same_input = (
        with_pass_order(before.preprocessing) == after.preprocessing
        and old.pixel_range == new.pixel_range
    )
    if old.labels[: before.outputs or None] != new.labels or not ("fp32" in same and same_input):
        return replace(new, models=models)
    if old.lessons:
        models[MAIN] = replace(models[MAIN], correction=before.correction, outputs=before.outputs)
        taught = "labels", "aliases", "lessons", "taught_images", "unconfirmed"
        new = replace(new, models=models, **{name: getattr(old, name) for name in taught})
    policies = {name: fitted for name, fitted in old.policies.items() if fitted.precision in same}
    return with_policies(replace(new, models=old.models | models), policies)


def _losses(old: Manifest, new: Manifest) -> list[str]:
    losses = []
    if plans := len(old.main.plans) - len(new.main.plans):
        losses.append(f"{plans} of its TensorRT plans were dropped: run `edgetta build` again")
    if names := [name for name in old.policies if name not in new.policies]:
        losses.append(
            f"its policies ({', '.join(names)}) no longer hold, and do not load until you run "
            "`edgetta calibrate` again"
        )
    if old.lessons and not new.lessons:
        losses.append("what it was taught was dropped: teach it again, or run `edgetta undo`")
    losses += [
        f"its {name} model was dropped: give --second again"
        for name in old.models
        if name not in new.models
    ]
    return losses
