"""Labelled sets: class folders, tables, .npz archives and images in memory."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgetta.data.archives import list_archive
from edgetta.data.arrays import list_in_memory
from edgetta.data.formats import list_path
from edgetta.data.listing import Listing
from edgetta.data.names import check_class_count, clean, match
from edgetta.data.splits import Wanted
from edgetta.errors import EdgettaError
from edgetta.files import as_path
from edgetta.host import usable_cores
from edgetta.imaging.depth import NoPixelRangeError, PixelRange, to_bytes
from edgetta.progress import progress
from edgetta.text import get_logger

log = get_logger(__name__)

_MEASURED_IMAGES = 31  # for the shape of a typical one
DIGEST_SIZE = 16
_CHUNK = 16  # images hashed in one task: for small ones, a task each costs more than the hashing
_MAX_THREADS = 8  # each holds a decoded image
_NAMED_IN_WARNING = 20


@dataclass(frozen=True, eq=False, repr=False)
class LabelledSet:
    """Images with their classes. Pixels stay on disk until `image` is called."""

    classes: tuple[str, ...]
    labels: np.ndarray  # (n,) indices into classes
    names: tuple[str, ...]
    groups: np.ndarray | None  # (n,); images that share a number belong in one fold
    digests: list[bytes]  # of the decoded pixels and their shape
    read: Callable[[int], np.ndarray]
    unreadable: tuple[str, ...] = ()
    unnamed: bool = False  # the classes are bare indices
    numbers: Mapping[str, str] = field(default_factory=dict)  # by class, where it has both
    unchecked: int = 0  # as `Listing.unchecked`
    files: tuple[Path, ...] | None = None  # absolute; None for an .npz and for images in memory
    boxes: np.ndarray | None = None  # (n, 4) xmin, ymin, xmax, ymax in the upright file's pixels
    groups_are_pictures: bool = False  # each holds one picture's boxes; the data stated none

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def samples(self) -> np.ndarray:
        """A number for each image, which it shares with its group and with its exact copies."""
        joined: dict[object, object] = {}

        def root(key: object) -> object:
            while (parent := joined.setdefault(key, key)) != key:
                joined[key] = key = joined[parent]
            return key

        if self.groups is not None:
            for pixels, group in zip(self.digests, self.groups.tolist(), strict=True):
                joined[root(pixels)] = root(group)
        numbers: dict[object, int] = {}
        return np.array([numbers.setdefault(root(pixels), len(numbers)) for pixels in self.digests])

    @property
    def states_groups(self) -> bool:
        return self.groups is not None and not self.groups_are_pictures

    def some_shapes(self) -> list[tuple[int, int]]:
        """The width and height of a few images from all over the set."""
        rows = np.random.RandomState(0).permutation(len(self))[:_MEASURED_IMAGES]
        return [(image.shape[1], image.shape[0]) for image in map(self.image, rows.tolist())]

    def image(self, index: int) -> np.ndarray:
        """Image `index` as (height, width, 3) uint8 RGB. Any thread may call this."""
        return self.read(range(len(self))[index])

    def subset(self, indices: Iterable[int] | np.ndarray) -> "LabelledSet":
        """These images in this order, or those that a boolean mask picks, with the same classes."""
        chosen = np.arange(len(self))[list(indices)]
        return replace(
            self,
            labels=self.labels[chosen],
            names=tuple(self.names[index] for index in chosen),
            groups=None if self.groups is None else self.groups[chosen],
            digests=[self.digests[index] for index in chosen],
            read=lambda index: self.read(int(chosen[index])),
            files=None if self.files is None else tuple(self.files[index] for index in chosen),
            boxes=None if self.boxes is None else self.boxes[chosen],
        )

    def aligned(self, labels: Sequence[str], aliases: Sequence[str] = ()) -> "LabelledSet":
        """The same images with a model's labels as their classes, matched by name.

        Bare indices index the labels, unless the labels are themselves those numbers. This is
        for judging a model, so labels that are its own answers are refused.
        """
        if self.unchecked:
            raise EdgettaError(
                f"{self.unchecked:,} of the data's labels are still a model's own answers, and "
                "would make it look right.",
                "Check them, and then clear their labelled_by cells or remove that column.",
            )
        used, positions = np.unique(self.labels, return_inverse=True)
        names = [self.classes[index] for index in used]
        numerals = {clean(label).lstrip("0") or "0" for label in labels}
        if self.numbers and all(label.isdecimal() for label in labels):  # the model has no names
            names = [self.numbers[name] for name in names]
        if not self.unnamed or numerals.issuperset(names):
            used = np.array(match(names, labels, aliases), np.int64)
        elif used.max() >= len(labels):
            raise EdgettaError(
                f"The data has label {used.max()}, but the model has {len(labels)} classes.",
                "Number them from 0, or give their names; in an .npz, as a 'classes' array.",
            )
        return replace(
            self, classes=tuple(labels), labels=used[positions], unnamed=False, numbers={}
        )


def digest(image: np.ndarray) -> bytes:
    hasher = hashlib.sha256(repr(image.shape).encode())
    hasher.update(np.ascontiguousarray(image).data)
    return hasher.digest()[:DIGEST_SIZE]


def digests_of(blob: bytes) -> set[bytes]:
    """The digests that were stored end to end."""
    return {blob[start : start + DIGEST_SIZE] for start in range(0, len(blob), DIGEST_SIZE)}


def open_set(
    source: Any,
    pixel_range: PixelRange | None = None,
    part: str | None = None,
    split: str | None = None,
) -> LabelledSet:
    """Open a path or images in memory, and decode and hash each image once.

    `pixel_range` says which values of 16-bit images are black and white. Of a set with splits,
    `part` is taken, or all if that is None. `split` is the user's choice, which overrides it.
    """
    path = as_path(source, "data") if isinstance(source, str | os.PathLike) else "the data"
    if isinstance(path, Path) and not (path.suffix.lower() == ".npz" and path.is_file()):
        listing = list_path(path, Wanted(part, split))
    else:
        Wanted(part, split).among([], path)
        if isinstance(source, LabelledSet):
            return source
        listing = list_archive(path) if isinstance(path, Path) else list_in_memory(source)
    if not listing.names:
        raise EdgettaError(f"There are no labelled images in {path}.")
    classes = tuple(dict.fromkeys([*listing.classes, *sorted(set(listing.labels))]))
    check_class_count(len(classes), path)

    def read(index: int) -> np.ndarray:
        pixels = to_bytes(listing.read(index), pixel_range, f"The image {listing.names[index]}")
        return np.ascontiguousarray(pixels)

    digests, failures = _verify(read, _reading_order(listing))
    if len(failures) == len(digests):
        raise EdgettaError(
            f"None of the {len(digests):,} images of {path} is usable. {failures[0]}"
        )
    if failures:
        log.warning(
            "Left out %d unreadable image(s) of %d in %s:", len(failures), len(digests), path
        )
        for failure in list(failures.values())[:_NAMED_IN_WARNING]:
            log.warning("  %s", failure)
        if len(failures) > _NAMED_IN_WARNING:
            log.warning("  and %s more", f"{len(failures) - _NAMED_IN_WARNING:,}")
    numbers = {name: index for index, name in enumerate(classes)}
    whole = LabelledSet(
        classes=classes,
        labels=np.array([numbers[name] for name in listing.labels], np.int64),
        names=tuple(listing.names),
        groups=None if listing.groups is None else _number(listing.groups),
        digests=digests,
        read=read,
        unreadable=tuple(listing.names[index] for index in failures),
        unnamed=listing.unnamed,
        numbers=listing.numbers,
        unchecked=listing.unchecked,
        files=None if listing.files is None else tuple(listing.files),
        boxes=listing.boxes() if listing.boxes else None,
        groups_are_pictures=listing.groups_are_pictures,
    )
    return whole.subset(index for index in range(len(whole)) if index not in failures)


def _reading_order(listing: Listing) -> Sequence[int]:
    """The boxes of a picture come together, so that it is decoded once."""
    indices, files = range(len(listing.names)), listing.files
    return sorted(indices, key=lambda at: str(files[at])) if files and listing.boxes else indices


def _verify(
    read: Callable[[int], np.ndarray], indices: Sequence[int]
) -> tuple[list[bytes], dict[int, str]]:
    """Every image's digest, and why each of those that have an empty one failed."""
    failures = {}

    def check(index: int) -> bytes:
        try:
            return digest(read(index))
        except NoPixelRangeError:  # leaving these out would keep only the set's brightest images
            raise
        except EdgettaError as error:
            failures[index] = str(error)
            return b""

    chunks = (indices[start : start + _CHUNK] for start in range(0, len(indices), _CHUNK))
    threads = min(_MAX_THREADS, usable_cores())
    digests: list[bytes] = []
    with progress("Checking images", len(indices)) as advance, ThreadPoolExecutor(threads) as pool:
        for done in pool.map(lambda chunk: list(map(check, chunk)), chunks):
            digests += done
            advance(len(done))
    return [digests[at] for at in np.argsort(indices)], dict(sorted(failures.items()))


def _number(groups: Sequence[str]) -> np.ndarray:
    numbers: dict[str | int, int] = {}
    keys = (group or index for index, group in enumerate(groups))
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
