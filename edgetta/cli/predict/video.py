"""`edgetta predict CLIP`"""

import sys
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

from edgetta.cli.output import prediction_fields, prediction_row, print_json, say_sorted
from edgetta.data.review import as_text, write_sheet
from edgetta.data.sorting import SortedFolder
from edgetta.imaging.video import Clip, captioned_copy
from edgetta.outputs import Output
from edgetta.progress import progress
from edgetta.runtime.classifier import Classifier
from edgetta.runtime.stream import Stream
from edgetta.text import get_logger

log = get_logger(__name__)

COLUMNS = ("frame", "seconds", "model_label", "confidence", "reason", "passes", "age")


def predict_video(
    stream: Stream, path: Path, csv: Output | None, save: Output | None, as_json: bool
) -> None:
    records, rows, shown = [], [], None
    with closing(Clip(path)) as clip, ExitStack() as stack:
        add = None
        if save:
            partial = stack.enter_context(save.writing())
            add = stack.enter_context(captioned_copy(clip, partial, save.path))
        bar = progress("Classifying", clip.length or None, above_bar=sys.stdout.isatty())
        advance = stack.enter_context(bar)
        if sys.stdout.isatty() and not as_json:
            print("frame\tseconds\tlabel\tconfidence\tpasses\twhy no more passes")
        for number, (seconds, frame) in enumerate(clip.frames()):
            p = stream.predict(frame, "bgr")
            if as_json:
                records.append({"frame": number, "seconds": seconds, **prediction_fields(p)})
            elif shown != (shown := (p.label, p.reason)):
                print(number, prediction_row(f"{seconds:.2f}", p), sep="\t", flush=True)
            if csv:
                figures = f"{p.confidence:.4f}", p.reason, f"{p.passes:g}", p.age
                rows.append((number, f"{seconds:.3f}", as_text(p.label), *figures))
            if add:
                add(frame, p.reason or f"{p.label} {p.confidence:.0%}", p.accepted)
            advance(1)
    if as_json:
        print_json(records)
    if csv:
        write_sheet(csv, [COLUMNS, *rows])
    for written in filter(None, [csv, save]):
        log.info("Wrote %s.", written.path)
    clip.check_complete()


def hardest_of_clip(
    classifier: Classifier, path: Path, count: int, folder: SortedFolder | None, as_json: bool
) -> None:
    """The clip is read twice, so that no frames need be kept."""
    with closing(Clip(path)) as clip:
        frames = (frame for _, frame in clip.frames())
        found = dict(classifier.hardest(frames, count, "bgr", every_class=bool(folder)))
    records = []
    with closing(Clip(path)) as again:
        for number, (seconds, frame) in enumerate(islice(again.frames(), max(found) + 1)):
            if p := found.get(number):
                records.append({"frame": number, "seconds": seconds, **prediction_fields(p)})
                if not as_json:
                    print(number, prediction_row(f"{seconds:.2f}", p), sep="\t", flush=True)
                if folder:
                    folder.add_frame(f"{number}-{path.stem}", frame[..., ::-1], p.label)
    if as_json:
        print_json(records)
    if folder:
        say_sorted(folder)
    clip.check_complete()
