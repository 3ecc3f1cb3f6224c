"""The options of `split`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from edgetta.imaging.depth import check_pixel_range
from edgetta.options.flags import BlackAndWhite, Flag, Options, Overwrite


@dataclass(frozen=True)
class SplitOptions(Options):
    data: Annotated[
        Any, Flag("A folder of class folders, or a table of them.", "DATA", Path, is_argument=True)
    ]
    output: Annotated[Any, Flag("The .csv file to write.", "FILE", Path, short="-o")]
    _: KW_ONLY
    model: Annotated[
        Any, Flag("The published model whose features find near copies.", "MODEL", str)
    ] = "resnet18.a1_in1k"
    pixel_range: BlackAndWhite = None
    overwrite: Overwrite = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("pixel_range", check_pixel_range(self.pixel_range))
