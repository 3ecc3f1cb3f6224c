"""`edgetta predict`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from edgetta.api import Bundle
from edgetta.bundle.read import open_bundle
from edgetta.cli.options import EngineFlag, JsonFlag, with_flags
from edgetta.cli.predict.heat_maps import HeatMaps
from edgetta.cli.predict.images import Copies, ImageFiles, predict_images
from edgetta.cli.predict.video import hardest_of_clip, predict_video
from edgetta.data.sorting import SortedFolder
from edgetta.errors import EdgettaError
from edgetta.imaging.files import find_images
from edgetta.imaging.video import is_video
from edgetta.options.flags import BackendName, Deadline, Flag, Overwrite, PrecisionName, Threads
from edgetta.outputs import Output
from edgetta.policy.presets import FIXED_VIEWS


@with_flags(policy=FIXED_VIEWS)
def predict(
    engine: EngineFlag,
    images: Annotated[
        list[Path],
        Argument(
            metavar="IMAGE_FOLDER_OR_VIDEO...",
            help="Image files, folders to search for them, or one clip.",
        ),
    ],
    policy: Annotated[
        str | None,
        Flag("One of the bundle's policies, or:", "NAME"),
    ] = None,
    deadline_ms: Deadline = None,
    csv: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Also write the answers to this CSV. For images, --data reads it once corrected.",
        ),
    ] = None,
    hardest: Annotated[
        int | None, Option(min=1, metavar="N", help="List only the N frames most worth labelling.")
    ] = None,
    sort_into: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Copy those into a folder for each class, to correct."),
    ] = None,
    explain: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write a heat map of why, for each image.")
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="FILE.mp4", help="Write the clip with its labels drawn on.")
    ] = None,
    max_reuse: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="For how many frames a clip may keep a sure answer while nothing changes. By "
            "default 4, or none if the policy has costs.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    backend: BackendName = "auto",
    precision: PrecisionName = None,
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Classify images, or a clip.

    Each row has the path, the label, its confidence, the passes of the model that it took, and why
    it took no more, between tabs: confident (sure enough that the policy spends no more on it),
    exhausted (it had every view), stable (more views changed nothing), deadline or budget. If the
    answer is not accepted, the reason stands there instead: unsure, drift, unknown or bad frame.

    A clip goes through a stream, which remembers earlier frames. It gets a row for each change of
    label, with the frame and the seconds in place of the path. --json and --csv have every frame.

    \b
    Example:
      edgetta predict --engine parts photos/ one.jpg
    """
    options: dict[str, Any] = {"policy": policy, "precision": precision, "threads": threads}
    is_clip = any(map(is_video, images))
    if sort_into and not hardest:
        raise EdgettaError("--sort-into needs to know how many frames.", "Add --hardest N.")
    if (len(images) > 1 or explain) if is_clip else (save or max_reuse is not None):
        raise EdgettaError(
            "A clip is classified alone, --save and --max-reuse are for clips, and --explain "
            "is for images.",
            "Run predict once for each clip, and once for the images.",
        )
    bundle = Bundle(engine)
    sorted_into = SortedFolder(sort_into, bundle.labels, images) if sort_into else None
    if is_clip:
        if hardest and (save or csv or max_reuse is not None):
            raise EdgettaError(
                "For a clip, --hardest goes with none of --save, --csv and --max-reuse.",
                "Run those apart.",
            )
        sheet = Output(csv, "table of frames", overwrite, [*images, save]) if csv else None
        copy = Output(save, "captioned clip", overwrite, images) if save else None
        with bundle.load(backend, deadline_ms=deadline_ms, **options) as classifier:
            if hardest:
                hardest_of_clip(classifier, images[0], hardest, sorted_into, as_json)
            else:
                predict_video(classifier.stream(max_reuse), images[0], sheet, copy, as_json)
    else:
        paths = find_images(images)
        if not paths:
            raise EdgettaError(f"There are no images in {', '.join(map(str, images))}.")
        sheet = Output(csv, "table of answers", overwrite, paths) if csv else None
        heat_maps = HeatMaps(explain, paths, overwrite) if explain else None
        files = ImageFiles(paths, open_bundle(engine).manifest.pixel_range)
        with bundle.load(backend, **options) as classifier:
            copies = Copies(sheet, sorted_into, heat_maps)
            predict_images(classifier, files, deadline_ms, hardest, copies, as_json)
