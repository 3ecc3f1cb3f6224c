"""What the user must know of a lesson that was saved, beside its accuracy."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from edgetta.bundle.flags import calibrate_command
from edgetta.bundle.read import StoredBundle
from edgetta.policy.words import HOW_TO_CONFIRM
from edgetta.teach.lesson import Material
from edgetta.text import some


class RightAndAccepted(NamedTuple):
    """The shares of answers that are right and accepted, before and after."""

    new: tuple[float, float]
    old: tuple[float, float]


def notes_on(
    saved: StoredBundle, material: Material, policy: str, acted_on: Mapping[str, RightAndAccepted]
) -> list[str]:
    """`acted_on` has the policies whose costs, priors or threshold change their answers."""
    notes = [
        f"The table scores each image's likeliest class. With the costs and limits of policy "
        f"{name!r}, the answers that are right and accepted go from {new[0]:.1%} to {new[1]:.1%} "
        f"of the new images, and from {old[0]:.1%} to {old[1]:.1%} of the old."
        for name, (new, old) in acted_on.items()
    ]
    return [
        *notes,
        *_lost_promises(saved),
        *_lacking_classes(material, policy),
        *_added_classes(saved, material),
    ]


def _lost_promises(bundle: StoredBundle) -> Iterator[str]:
    for name, fitted in bundle.manifest.policies.items():
        policy, target = fitted.policy, fitted.wanted_accuracy
        promise = f"target accuracy of {target:g}" if target else "miss rate"
        if policy.target_accuracy or policy.max_miss:
            yield f"The {promise} of policy {name!r} is certified again, on old and new images."
            if policy.stream:
                yield "Its streams now answer each frame as `predict` does."
        elif target or fitted.wanted_max_miss:
            yield (
                f"Policy {name!r} no longer claims its {promise}: these images cannot certify it, "
                "so its threshold is only a best estimate. With a few hundred other images from "
                f"the camera that is to use it, run: {calibrate_command(bundle, name)}"
            )


def _lacking_classes(material: Material, policy: str) -> Iterator[str]:
    if (material.cameras(policy)[material.is_new] < 0).any():
        lacking = material.lacking(material.examples.lesson.max(), policy)
        yield (
            f"The lesson has no images of {some([material.labels[at] for at in lacking])}. So if "
            "it is from a new camera, the drift alarm will still sound there. Add them to it, or "
            "calibrate again if they never appear."
        )


def _added_classes(saved: StoredBundle, material: Material) -> Iterator[str]:
    if unconfirmed := saved.manifest.unconfirmed_labels:
        yield (
            f"No lesson has shown that the other classes keep their answers under the camera of "
            f"{some(unconfirmed)}. So it is named, but not accepted. {HOW_TO_CONFIRM}"
        )
    if confirmed := set(material.unconfirmed.asked) - set(saved.manifest.unconfirmed):
        names = some([material.labels[at] for at in sorted(confirmed)])
        yield f"This confirms {names}, if one camera took its photos and the new ones."
