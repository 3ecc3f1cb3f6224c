"""The options of `teach`."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from edgetta.errors import EdgettaError
from edgetta.options.flags import (
    BackendName,
    Flag,
    Options,
    PrecisionName,
    SplitName,
    Threads,
    labelled_images,
)


@dataclass(frozen=True)
class TeachOptions(Options):
    data: Annotated[Any, labelled_images("A few images of each class that has changed or is new.")]
    _: KW_ONLY
    add: Annotated[
        Any,
        Flag(
            "A new class, which goes after the others, or one to confirm; may be repeated.",
            "CLASS",
            list[str],
        ),
    ] = None
    split: SplitName = None
    backend: BackendName = "auto"
    precision: PrecisionName = None
    threads: Threads = None

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [] if self.add is None else self.add
        names = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        if not all(isinstance(name, str) and name.strip() for name in names):
            raise EdgettaError(f"--add is {self.add!r}.", "Give the name of each new class.")
        self._set("add", names)
