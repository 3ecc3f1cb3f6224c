"""`edgetta predict IMAGES`"""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgetta.cli.output import prediction_fields, prediction_row, print_json, say_sorted
from edgetta.cli.predict.heat_maps import HeatMaps
from edgetta.data.review import Reviewed, write_review
from edgetta.data.sorting import SortedFolder
from edgetta.errors import EdgettaError
from edgetta.imaging.depth import PixelRange
from edgetta.imaging.files import read_image
from edgetta.imaging.prefetch import pooled, prefetch
from edgetta.outputs import Output
from edgetta.runtime.classifier import Classifier
from edgetta.runtime.prediction import Prediction
from edgetta.text import get_logger

log = get_logger(__name__)

POOLED = 10


class Copies(NamedTuple):
    """Where the answers go, beside stdout."""

    sheet: Output | None
    sorted_into: SortedFolder | None
    heat_maps: HeatMaps | None


class ImageFiles:
    """Reads ahead. A file that cannot be read is named, and left out."""

    def __init__(self, paths: list[Path], pixel_range: PixelRange | None) -> None:
        self.paths, self._pixel_range = paths, pixel_range
        self.read: list[Path] = []

    def images(self) -> Generator[np.ndarray, None, None]:
        images = prefetch(self.image, self.paths, np.size)
        for path, image in zip(self.paths, images, strict=True):
            if image.size:
                self.read.append(path)
                yield image

    def image(self, path: Path) -> np.ndarray:
        try:
            return read_image(path, self._pixel_range)
        except EdgettaError as error:
            log.warning("%s", error)
            return np.empty(0)


def predict_images(
    classifier: Classifier,
    files: ImageFiles,
    deadline_ms: float | None,
    hardest: int | None,
    copies: Copies,
    as_json: bool,
) -> None:
    sheet, sorted_into, heat_maps = copies
    records, reviewed = [], []
    if sys.stdout.isatty() and not as_json:
        print("path\tlabel\tconfidence\tpasses\twhy no more passes")
    with closing(files.images()) as images:
        found = (
            classifier.hardest(images, hardest, every_class=bool(sorted_into))
            if hardest
            else _each(classifier, images, deadline_ms)
        )
        for at, p in found:
            path = files.read[at]
            reviewed.append(Reviewed(path, p.label, p.confidence, p.reason))
            if sorted_into:
                sorted_into.add_file(path, p.label)
            if heat_maps and (image := files.image(path)).size:
                heat_maps.write(path, image, classifier.explain(image, label=p.label))
            if as_json:
                records.append({"path": str(path), **prediction_fields(p)})
            else:
                print(prediction_row(str(path), p), flush=True)
    if as_json:
        print_json(records)
    if sorted_into:
        say_sorted(sorted_into)
    if sheet:
        write_review(sheet, reviewed)
        log.info(
            "Wrote %s. Correct its label column, and give it to teach or finetune as --data.",
            sheet.path,
        )
    if unread := len(files.paths) - len(files.read):
        raise EdgettaError(f"{unread} of {len(files.paths)} images could not be read.")


def _each(
    classifier: Classifier, images: Iterator[np.ndarray], deadline_ms: float | None
) -> Iterator[tuple[int, Prediction]]:
    """A deadline is each image's own, so then they cannot share batches."""
    pools = pooled(images, POOLED if deadline_ms is None else 1, np.size)
    return enumerate(
        p for pool in pools for p in classifier.predict_batch(pool, deadline_ms=deadline_ms)
    )
