"""How an option is described, and those that several commands share."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar, get_args

from edgetta.backends.registry import BACKEND_CHOICES
from edgetta.bundle.manifest import Precision
from edgetta.errors import EdgettaError
from edgetta.files import as_path
from edgetta.imaging.views import CropMode

Keywords = ParamSpec("Keywords")
Given = TypeVar("Given")
Owner = TypeVar("Owner")
Returned = TypeVar("Returned")


@dataclass(frozen=True)
class Flag:
    """An option as the shell shows it. One without a `Flag` is for Python alone."""

    help: str
    metavar: str | None = None  # none for a switch
    kind: Any = None  # the type that the shell gives, where Python takes more
    choices: tuple[str, ...] = ()
    least: int | None = None
    most: int | None = None
    short: str | None = None
    is_argument: bool = False


@dataclass(frozen=True)
class Options:
    """Checks each choice, and makes a `Path` of each path."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, flag = getattr(self, field.name), flag_in(field.type)
            if flag is None or value is None:
                continue
            if flag.choices and value not in flag.choices:
                raise EdgettaError(
                    f"{flag_name(field.name)} is {value!r}.",
                    f"Use one of {', '.join(flag.choices)}.",
                )
            may_be_data = flag.metavar == "PATH" and not isinstance(value, str | os.PathLike)
            if flag.kind is Path and not may_be_data:
                self._set(field.name, as_path(value, flag_name(field.name)))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def flag_in(annotation: Any) -> Flag | None:
    return next(iter(getattr(annotation, "__metadata__", ())), None)


def flag_name(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def takes(
    options: Callable[Keywords, Given],
) -> Callable[[Callable[[Given], Returned]], Callable[Keywords, Returned]]:
    """Callers pass the fields of `options`, and the function gets them as one value."""

    def decorate(function: Callable[[Given], Returned]) -> Callable[Keywords, Returned]:
        @wraps(function)
        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Returned:
            return function(options(*arguments, **keywords))

        return _signed(call, function, options)

    return decorate


def method_takes(
    options: Callable[Keywords, Given],
) -> Callable[
    [Callable[[Owner, Given], Returned]], Callable[Concatenate[Owner, Keywords], Returned]
]:
    """`takes`, for a method."""

    def decorate(
        method: Callable[[Owner, Given], Returned],
    ) -> Callable[Concatenate[Owner, Keywords], Returned]:
        @wraps(method)
        def call(
            owner: Owner, /, *arguments: Keywords.args, **keywords: Keywords.kwargs
        ) -> Returned:
            return method(owner, options(*arguments, **keywords))

        return _signed(call, method, options)

    return decorate


def _signed(call: Any, function: Callable[..., Any], options: Callable[..., Any]) -> Any:
    """So that `help` and the reference show the keywords."""
    own = inspect.signature(function)
    parameters = [
        *list(own.parameters.values())[:-1],
        *inspect.signature(options).parameters.values(),
    ]
    call.__signature__ = own.replace(parameters=parameters)
    return call


def labelled_images(text: str) -> Flag:
    kinds = "Class folders, a table of paths and labels, a COCO or YOLO set, or an .npz."
    return Flag(f"{text} {kinds}", "PATH", Path)


def one_of(choices: tuple[str, ...], text: str) -> Flag:
    return Flag(text, "NAME", str, choices)


BackendName = Annotated[
    str, one_of(tuple(BACKEND_CHOICES), "What runs the model; auto takes the fastest.")
]
PrecisionName = Annotated[
    Precision | None,
    one_of(get_args(Precision), "The number format; by default, the one exported."),
]
Threads = Annotated[
    int | None, Flag("CPU threads; by default, one for each core.", "N", least=1, most=1024)
]
Deadline = Annotated[
    float | None, Flag("Start no extra pass that would take a frame past this time.", "MS", least=0)
]
Fit = Annotated[
    CropMode | None,
    one_of(get_args(CropMode), "Crop, stretch or pad each image to the input, as you will boxes."),
]
BlackAndWhite = Annotated[
    Any,
    Flag(
        "The values of black and white in 16-bit images, such as 0 4095 for 12 bits.",
        "LOW HIGH",
        tuple[int, int],
    ),
]
Overwrite = Annotated[bool, Flag("Replace a file that edgetta did not write, or that has changed.")]
SplitName = Annotated[
    str | None,
    Flag("The part to take of a set that has splits, in place of the usual one.", "NAME"),
]
