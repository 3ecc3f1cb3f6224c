"""Preprocessing and policies, said in words."""

from collections import Counter
from collections.abc import Iterator, Sequence

from edgetta.imaging.views import Preprocessing, View, size_name
from edgetta.policy.schema import MAIN, Policy, Stage

HOW_TO_CONFIRM = (
    "With the camera that took its photos, take two photos of each other class that were never "
    "taught. Put them all in the lesson that has its own, and run `edgetta teach` on that, naming "
    "it in --add."
)
_NUMBERS = ("a", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def describe_preprocessing(preprocessing: Preprocessing) -> str:
    _, height, width = preprocessing.input_size
    fitting = {
        "center": "scaled to cover the input",
        "squash": "stretched to the input's shape",
        "border": "scaled to fit inside the input and padded",
    }[preprocessing.crop_mode]
    kept = "" if preprocessing.crop_pct == 1 else f" {preprocessing.crop_pct:.0%}"
    crop = f", and its central{kept or ' part'} is kept"
    uncropped = not kept and preprocessing.crop_mode != "center"
    return (
        f"The model's input is {height}x{width}. A frame is {fitting}{'' if uncropped else crop}."
    )


def describe_policy(
    policy: Policy,
    shares: Sequence[float] = (),
    has_checks: bool = False,
    labels: Sequence[str] = (),
) -> str:
    """`shares` holds the share of frames that run each stage, where that is known."""
    sentences = *_views(policy, shares), *_labels(policy, labels), *_verdicts(policy, has_checks)
    return " ".join([*sentences, *_stream(policy)])


def _views(policy: Policy, shares: Sequence[float]) -> Iterator[str]:
    first, *later = policy.stages
    opening, view = _describe_stage(first), first.views[0]
    if view.anchor != "eval" and len(first.views) == 1:
        span = f", which spans {view.width:.1%} of the frame," if view.width < 1 else ""
        opening += f"{span} in place of the plain view"
    if first.pass_cost != 1:
        unit = "of a pass" if first.pass_cost < 1 else "passes"
        opening += f", which costs {first.pass_cost:.2f} {unit}"
    yield f"Every frame gets {opening}."
    steps = [_describe_stage(stage) for stage in later]
    if later and shares:
        parts = []
        for at, (share, step) in enumerate(zip(shares[1:], steps, strict=True)):
            frames = f"{share:.0%}" if share > 0.005 else "under 1%"
            if step.startswith("a ") and step in steps[:at]:
                step = step.replace("a ", "another ", 1)
            parts.append(f"{frames} {step}" if at else f"{frames} also get {step}")
        yield f"{'; '.join(parts)}.".capitalize()
    elif later:
        yield f"The more stressed it is, the more of these it gets: {'; '.join(steps)}."
    if policy.fit:
        yield f"Frames and boxes are fitted to the input by {policy.fit!r}."


def _labels(policy: Policy, labels: Sequence[str]) -> Iterator[str]:
    if policy.keep_label:
        yield "Extra views change the confidence, and never the label."
    for at, rate in policy.max_miss.items() if labels else ():
        yield f"At most {100 * rate:g}% of {labels[at]!r} is passed as an ordinary class."
    pairs = enumerate(zip(labels, policy.costs, strict=False))
    unpromised = (pair for at, pair in pairs if at not in policy.max_miss)
    if costs := [f"{name!r} costs {cost:g}" for name, cost in unpromised if cost != 1]:
        yield f"Missing {', '.join(costs)} ordinary errors, and labels are the cheapest guess."
    if policy.priors:
        yield "Confidence allows for each class's share of the real frames."


def _verdicts(policy: Policy, has_checks: bool) -> Iterator[str]:
    if has_checks:
        yield "Unknown objects and bad frames are not accepted."
    elif policy.usable:
        yield "Blank and saturated frames are not accepted."
    if policy.accept_above is not None:
        promise = "calibrate again for a guarantee"
        if policy.target_accuracy:
            promise = f"at least {100 * policy.target_accuracy:g}% of those are right"
        yield f"{_accepted_from(policy.accept_above)}; {promise}."
    if (policy.target_accuracy or policy.max_miss) and policy.most_views > 1:
        cut = policy.accept_cut_short_above
        rule = "is never accepted" if cut is None else f"needs {cut:.4f}"
        yield f"One that a deadline or a cap cuts short {rule}."


def _accepted_from(confidence: float) -> str:
    if confidence < 5e-5:
        return "No answer is too unsure to accept"
    return f"Answers are accepted from a confidence of {confidence:.4f}"


def _stream(policy: Policy) -> Iterator[str]:
    if stream := policy.stream:
        yield (
            f"A stream keeps {stream.memory:.0%} of its evidence from frame to frame, and reuses a "
            f"sure answer while the picture changes by under {stream.reuse_below:.0%} of "
            "its contrast."
        )
        if stream.accept_above is not None:
            yield f"It reaches the target from a confidence of {stream.accept_above:.4f}."


def _describe_stage(stage: Stage) -> str:
    parts = []
    for kind, count in Counter(map(_kind, stage.views)).items():
        number = _NUMBERS[count - 1] if count <= len(_NUMBERS) else count
        unique = kind.startswith(("the ", "its "))
        parts.append(kind if unique else f"{number} {kind}{'s' * (count > 1)}")
    views = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    views += f" at {size_name(stage.size)} px" if stage.size else ""
    return views if stage.model == MAIN else f"{views} from the second model"


def _kind(view: View) -> str:
    if view.gain != 1 or view.offset:
        return "brighter view" if view.gain + view.offset > 1 else "darker view"
    if view.anchor == "frame":
        return "whole-frame view"
    if view.anchor == "box":
        if view.width == view.height == 1:
            return "full-width view"
        central = abs(2 * view.x + view.width - 1) + abs(2 * view.y + view.height - 1) < 1e-6
        return "central zoom" if central else "side crop"
    if view.x or view.y:
        return "shifted view"
    return "its mirror image" if view.flip else "the plain view"
