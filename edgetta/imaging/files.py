"""Image files: finding them, and decoding them to upright 8-bit RGB."""

import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from edgetta.errors import EdgettaError
from edgetta.imaging.depth import PixelRange, to_bytes
from edgetta.imaging.frames import MAX_PIXELS, check_size

HEAT_MAP = ".heat.png"
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".avif", ".heic", ".heif"}
)
"""Pillow may lack a decoder for the last few: such files are then reported, not passed over."""

_ORIENTATION = 0x0112  # the EXIF tag
_JUNK_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__")
_LARGE_PIXELS = 16_000_000
_large_lock = threading.Lock()  # decoding takes several times an image's size, so these take turns
_filters_lock = threading.Lock()  # Python's warning filters are shared by all threads


def read_image(path: str | os.PathLike[str], pixel_range: PixelRange | None = None) -> np.ndarray:
    """An image file as upright (height, width, 3) uint8 RGB."""
    return to_bytes(decode_image(path), pixel_range, str(path))


def decode_image(path: str | os.PathLike[str]) -> np.ndarray:
    """An image file as upright (height, width, 3) RGB: uint8, or uint16 where it is that deep."""
    with _decoding(str(path)), Path(path).open("rb") as file:
        image = _open(file)
        with _large_lock if image.width * image.height > _LARGE_PIXELS else nullcontext():
            return decode_pil(image, str(path))


def decode_pil(image: Image.Image, name: str = "The image") -> np.ndarray:
    """As `decode_image`, for a PIL image. Alpha is dropped, as timm drops it."""
    check_size(*image.size, name)
    with _decoding(name):
        pixels = _deep_pixels(image) if _is_narrowed(image) else _upright_pixels(image)
    if pixels.ndim == 3:
        return pixels
    if pixels.dtype.kind == "f" or pixels.min(initial=0) < 0 or pixels.max(initial=0) >= 1 << 16:
        raise EdgettaError(
            f"{name} has {pixels.dtype} pixels, whose range cannot be known.",
            "Scale it to 8 or 16 bits as you did for training.",
        )
    return np.repeat(pixels.astype(np.uint16)[..., None], 3, axis=2)


def _open(file: IO[bytes]) -> Any:
    with _filters_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we set the limit
        return Image.open(file, formats=_formats())


def _upright_pixels(image: Image.Image) -> np.ndarray:
    """uint8 RGB; or one plane, for grey of over 8 bits, which Pillow would clip to white."""
    image.load()  # which turns a TIFF upright; Pillow 9 would turn it again
    if image.format != "TIFF" and image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("P", "La"):  # these cannot drop their alpha in one step
        image = image.convert("RGBA" if image.mode == "P" else "LA")
    as_it_is = image.mode[0] in "IF" or image.mode == "RGB"
    return np.asarray(image if as_it_is else image.convert("RGB"))


def _is_narrowed(image: Image.Image) -> bool:
    """Whether Pillow would not give a file's own 16-bit values. Only its decoder shows that."""
    tiles = getattr(image, "tile", None) or ()
    return any(
        arguments[-1] > 255
        if codec == "ppm"
        else image.mode in ("RGB", "RGBA") and re.search(r"^\W*RGB[AX]?;16[BLN]", str(arguments))
        for codec, _, _, arguments in tiles
    )


def _deep_pixels(image: Any) -> np.ndarray:
    """16-bit values where Pillow keeps only 8 bits of colour, or rescales a PNM file's."""
    codec, _, offset, _ = image.tile[0]
    if codec == "ppm":
        image.fp.seek(offset)
        shape = image.height, image.width, *[3] * (image.mode == "RGB")
        return np.ndarray(shape, ">u2", image.fp.read()).astype(np.uint16)
    # Told the opposite byte order, the decoder takes the low byte of each value for its high one.
    again = _open(image.fp)
    again.tile = [_in_opposite_order(tile) for tile in again.tile]
    low_bytes = _upright_pixels(again)
    return _upright_pixels(_open(image.fp)).astype(np.uint16) << 8 | low_bytes


def _in_opposite_order(tile: Any) -> Any:
    mode, *rest = (tile[3],) if isinstance(tile[3], str) else tile[3]
    mode = mode[:-1] + ("L" if mode.endswith("B") else "B")  # native order is little-endian
    arguments = (mode, *rest) if rest else mode
    return tile._replace(args=arguments) if hasattr(tile, "args") else (*tile[:3], arguments)


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except (EdgettaError, MemoryError):  # a lack of memory is not the file's fault
        raise
    except Image.DecompressionBombError as error:
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        cause = f"{name} is over the limit of {limit / 10**6:g} megapixels."
        raise EdgettaError(cause, "Scale it down or cut it into tiles.") from error
    except UnidentifiedImageError as error:
        cause = f"{name} is not an image that can be decoded."
        raise EdgettaError(cause, "Save it as JPEG or PNG.") from error
    except Exception as error:  # decoders raise many types for a damaged file
        reason = getattr(error, "strerror", None) or error
        raise EdgettaError(f"{name} cannot be read: {reason}.") from error


@cache
def _formats() -> tuple[str, ...]:
    """The decoders for SUFFIXES alone; some of Pillow's others start external programs."""
    Image.init()
    known = Image.registered_extensions()
    return tuple(sorted({known[suffix] for suffix in SUFFIXES & known.keys()} & Image.OPEN.keys()))


def is_image_name(name: str) -> bool:
    """A heat map that edgetta drew is never taken for a frame."""
    has_suffix = "." + name.rpartition(".")[2].lower() in SUFFIXES and "." in name
    return has_suffix and not name.endswith(HEAT_MAP)


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Files as they are given, and the images anywhere under folders, in sorted order."""
    found: list[Path] = []
    for path in map(Path, paths):
        if not os.path.lexists(path):
            raise EdgettaError(f"{path} does not exist.")
        found.extend(_walk(path, set()) if path.is_dir() else [path])
    return found


def list_folder(folder: Path) -> list[Path]:
    """A folder's sorted entries, without hidden ones, junk, or links back up to its parents."""
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
        paths = (folder, *folder.resolve().parents, *folder.parents)
        above = {path.resolve() for path in paths} if any(map(Path.is_dir, entries)) else set()
        return [
            entry
            for entry in entries
            if not entry.name.startswith(".")
            and entry.name not in _JUNK_FOLDERS
            and not (entry.is_dir() and entry.resolve() in above)
        ]
    except OSError as error:
        raise EdgettaError(f"The folder {folder} cannot be read: {error.strerror}.") from error


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for entry in list_folder(folder):
        if entry.is_dir():
            if entry.resolve() not in seen:
                yield from _walk(entry, seen)
        elif is_image_name(entry.name) and (entry.is_file() or not entry.exists()):
            yield entry  # a broken link too, so that it is reported
