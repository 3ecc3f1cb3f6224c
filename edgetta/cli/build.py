"""`edgetta build`"""

from typing import Annotated

from typer import Option

from edgetta.api import Bundle
from edgetta.cli.options import EngineFlag, PrecisionFlag, call_on_bundle
from edgetta.cli.output import show


def build(
    engine: EngineFlag,
    precision: PrecisionFlag = None,
    workspace_mb: Annotated[
        int | None, Option(min=1, metavar="MB", help="The most working memory for TensorRT.")
    ] = None,
    quick: Annotated[
        bool, Option("--quick", help="Build several times sooner, for a slightly slower plan.")
    ] = False,
    sizes: Annotated[
        str | None,
        Option(
            "--sizes",
            metavar="SIZES",
            help="Input sizes to cover beside those that the policies use: all, or a list such as "
            "160,192. calibrate can then choose among them.",
        ),
    ] = None,
) -> None:
    """Compile the model for this GPU with TensorRT.

    The result, a plan, is added to the bundle. It runs only on this kind of GPU and this version of
    TensorRT, so run this on the robot. It can take minutes.

    \b
    Example:
      edgetta build --engine parts
    """
    show(call_on_bundle(Bundle.build, locals()))
