"""`edgetta calibrate`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from edgetta.api import Bundle
from edgetta.bundle.manifest import DEFAULT_POLICY
from edgetta.calibrate.presets import PRESETS, STAGED
from edgetta.cli.options import (
    BackendFlag,
    EngineFlag,
    FitFlag,
    JsonFlag,
    PrecisionFlag,
    ThreadsFlag,
    call_on_bundle,
    labelled_images,
    listed,
)
from edgetta.cli.output import show


def calibrate(
    engine: EngineFlag,
    data: Annotated[
        Path, labelled_images("A few hundred images that the model was not trained on.")
    ],
    budget: Annotated[
        float | None,
        Option(
            metavar="PASSES",
            help="The most passes a frame, on average; 1.5 by default. A smaller view costs "
            "its share of a pass, so this may be under 1.",
        ),
    ] = None,
    budget_ms: Annotated[
        float | None,
        Option(metavar="MS", help="The most time a frame, on average, on this machine."),
    ] = None,
    keep_label: Annotated[
        bool,
        Option("--keep-label", help="Use extra passes for a truer confidence, never a new label."),
    ] = False,
    policy: Annotated[
        str,
        Option(
            metavar="PRESET",
            help="The method. staged is edgetta's own, and static is for package --static. "
            "The others are for comparing with the "
            f"papers. One of:{listed(PRESETS)}",
        ),
    ] = STAGED,
    name: Annotated[
        str,
        Option("--name", metavar="NAME", help="Save under this name, to keep several policies."),
    ] = DEFAULT_POLICY,
    holdout: Annotated[
        float | None,
        Option(
            metavar="SHARE", help="Keep this share of the images out of the fit, and score on it."
        ),
    ] = None,
    target_accuracy: Annotated[
        float | None,
        Option(
            metavar="SHARE", help="Accept only answers that are this often right, such as 0.99."
        ),
    ] = None,
    reject_unknown: Annotated[
        bool,
        Option(
            "--reject-unknown",
            help="Do not accept things in no class, or blank, saturated or blurred frames. "
            "It needs no examples of them.",
        ),
    ] = False,
    reject_share: Annotated[
        float | None,
        Option(
            metavar="SHARE", help="The share of good frames to give up for that; 0.05 by default."
        ),
    ] = None,
    cost: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=X", help="Missing this class costs X ordinary errors; may be repeated."
        ),
    ] = None,
    stream: Annotated[
        bool,
        Option("--stream", help="Also fit streams. The set's groups are tracks in frame order."),
    ] = False,
    second: Annotated[
        Path | None, Option(metavar="BUNDLE", help="The second model, for sa-tts-ensemble.")
    ] = None,
    fit: FitFlag = None,
    backend: BackendFlag = "auto",
    precision: PrecisionFlag = None,
    threads: ThreadsFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit a policy, and save it in the bundle.

    A policy says which frames get more than one pass of the model, and on which views of them, such
    as a mirror image or a crop. It also corrects the confidence, so that answers given at 90% are
    right 90% of the time.

    \b
    Example:
      edgetta calibrate --engine parts --data val --budget 1.5
    """
    show(call_on_bundle(Bundle.calibrate, locals()), as_json)
