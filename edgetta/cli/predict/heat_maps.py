"""`edgetta predict --explain FOLDER`"""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgetta.errors import EdgettaError
from edgetta.imaging.files import HEAT_MAP
from edgetta.outputs import Output
from edgetta.runtime.explaining.overlay import overlay

_SIDES = 256, 1024  # the least and the most pixels along a picture's longer side


class HeatMaps:
    """A picture for each image. Making one checks at once that all of them can be written.

    The images' folders are repeated inside `folder`, from the one that holds them all.
    """

    def __init__(self, folder: Path, paths: Sequence[Path], overwrite: bool) -> None:
        whole = {path: Path(os.path.normpath(path.absolute())) for path in paths}
        top = os.path.commonpath([path.parent for path in whole.values()] or [folder])
        read = {os.path.realpath(path) for path in paths}  # `resolve` raises on a loop of links
        self._outputs: dict[Path, Output] = {}
        for path, full in whole.items():
            target = folder / f"{full.relative_to(top)}{HEAT_MAP}"
            if os.path.realpath(target) in read:
                raise EdgettaError(
                    f"{target} is one of the images, so it cannot be a heat map too.",
                    "Give --explain a folder outside those of the images.",
                )
            self._outputs[path] = Output(target, "heat map", overwrite, new_folder=True)

    def write(self, path: Path, image: np.ndarray, heat: np.ndarray) -> None:
        """`image` is the RGB content of `path`."""
        picture = overlay(image, heat, int(np.clip(max(heat.shape), *_SIDES)))
        with self._outputs[path].writing() as partial:
            picture.save(partial, "PNG")
