"""Taking another bundle's model in as a second."""

from pathlib import Path

from msgspec.structs import replace

from edgetta.bundle.manifest import File, Manifest, Model
from edgetta.bundle.policies import with_outdated
from edgetta.bundle.read import StoredBundle, open_bundle
from edgetta.errors import EdgettaError
from edgetta.policy.schema import SECOND
from edgetta.text import get_logger, some

log = get_logger(__name__)


def open_second(bundle: StoredBundle, path: Path) -> tuple[StoredBundle, Model]:
    """The other bundle, and its main model with its outputs put in the order of ours."""
    other, own = open_bundle(path), bundle.manifest.models.get(SECOND)
    if other.manifest.lessons:
        raise EdgettaError(
            f"{path} has been taught, and its lessons cannot be copied into another bundle.",
            "Give a second model that has not, and then teach the pair.",
        )
    if own and own.correction and _is_copy(own, bundle.manifest, other.manifest):
        return bundle, own  # with what it has learnt here
    ours = bundle.manifest.labels
    theirs = {name: at for at, name in enumerate(other.manifest.labels)}
    differences = [
        f"only {each.path} has {some(sorted(names))}"
        for each, names in [(bundle, set(ours) - set(theirs)), (other, set(theirs) - set(ours))]
        if names
    ]
    if (own_outputs := bundle.manifest.main.outputs) and set(theirs) == set(ours[:own_outputs]):
        raise EdgettaError(
            f"{path} lacks {some(ours[own_outputs:])}, which {bundle.path} has from `teach --add`.",
            "Give a second model that was fine-tuned on that too. Or export the main model to a "
            "new folder, calibrate it with --second, and teach the pair.",
        )
    if differences:
        raise EdgettaError(
            f"The two models differ in their classes: {'; '.join(differences)}.",
            "Both need the same, in any order. If only names differ, export one with --labels.",
        )
    if other.manifest.pixel_range != bundle.manifest.pixel_range:
        raise EdgettaError(
            f"{path} and {bundle.path} differ in their --pixel-range.",
            "Both models see the same frames, so export them with the same one.",
        )
    order = () if ours == other.manifest.labels else tuple(theirs[name] for name in ours)
    model = other.manifest.main
    return other, replace(model, output_order=order, training_images=other.manifest.training_images)


def _is_copy(own: Model, ours: Manifest, theirs: Manifest) -> bool:
    """Whether our second model is the other bundle's, as that is now. We may have added classes."""
    if own.graphs["fp32"].sha256 != theirs.main.graphs["fp32"].sha256:
        return False
    labels = tuple(theirs.labels[at] for at in own.output_order) or theirs.labels
    return (
        own.preprocessing == theirs.main.preprocessing
        and ours.pixel_range == theirs.pixel_range
        and ours.labels[: len(labels)] == labels
    )


def copy_of(other: StoredBundle, model: Model) -> tuple[Model, dict[File, bytes]]:
    """The model and its files, under names that do not clash with the main model's."""

    def renamed(file: File) -> File:
        return replace(file, name=f"{SECOND}-{file.name.removeprefix(f'{SECOND}-')}")

    copy = replace(
        model,
        graphs={precision: renamed(file) for precision, file in model.graphs.items()},
        probes=renamed(model.probes),
        int8_fp16=model.int8_fp16 and renamed(model.int8_fp16),
        plans=tuple(replace(plan, file=renamed(plan.file)) for plan in model.plans),
        maps=model.maps and renamed(model.maps),
        training_images=model.training_images and renamed(model.training_images),
    )
    return copy, {renamed(file): other.read(file) for file in model.files}


def with_second(manifest: Manifest, model: Model, policy_name: str) -> Manifest:
    """A bundle has one second model, so policies that were fitted with another become outdated."""
    old, policies = manifest.models.get(SECOND, model), dict(manifest.policies)
    if _identity(old) == _identity(model):  # keep the plans that were built since it was copied
        added = [
            plan for plan in model.plans if plan.file.name not in {p.file.name for p in old.plans}
        ]
        model = replace(model, plans=(*old.plans, *added))
    else:
        for name, fitted in manifest.policies.items():
            if SECOND in fitted.policy.models:
                del policies[name]
                if name != policy_name:
                    log.warning("Policy %r has lost its second model: calibrate it again.", name)
    models = {**manifest.models, SECOND: model}
    return with_outdated(manifest, replace(manifest, models=models, policies=policies))


def _identity(model: Model) -> tuple[object, ...]:
    return model.graphs, model.preprocessing, model.output_order
