"""Finding the pictures that a table names: by a path, a bare id, or a path on another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from urllib.parse import unquote

from edgetta.data.names import clean
from edgetta.data.splits import split_in
from edgetta.errors import EdgettaError
from edgetta.imaging.files import is_image_name
from edgetta.text import get_logger, some

log = get_logger(__name__)

_DEPTH = 4  # folders below the table
_MOST_ENTRIES = 2_000_000
_URL = re.compile(r"[a-z][a-z0-9]+://([^?#]*)", re.IGNORECASE)
_ABSOLUTE = re.compile(r"/|[a-z]:/", re.IGNORECASE)
# Label Studio serves a folder's files by a query, and puts 8 hex digits before an upload's name.
_LOCAL_FILE = re.compile(r".*/data/local-files/?\?d=(.*)")
_UPLOAD = re.compile(r".*/upload/(?:\d+/)?([0-9a-f]{8}-([^/]+))")

_Index = dict[str, list[str]]
"""Paths below a folder, by their file's name with and without its extension."""


def find_pictures(table: Path, names: Sequence[str], splits: Sequence[str] = ()) -> list[Path]:
    """Each name's absolute path. One that is not found is left to fail when it is read.

    Names are paths from the table's folder. Only if none of them is are they looked for below it.
    """
    folder = table.absolute().parent
    names = [name.replace("\\", "/") for name in names]
    plain = {name: _as_on_disk(folder, name) for name in dict.fromkeys(names)}
    if not names or any(map(os.path.isfile, plain.values())):
        return [plain[name] for name in names]
    if folder.name.lower() == "annotations":  # COCO keeps its pictures beside that folder
        folder = folder.parent
    hints = [split or split_in(table.stem) for split in splits or [""] * len(names)]
    keys = list(zip(names, hints, strict=True))
    found = _search(folder, list(dict.fromkeys(keys)), table)
    if found:
        (name, _), file = next(iter(found.items()))
        log.info("Found the pictures of %s below %s, such as %s for %r.", table, folder, file, name)
    return [folder / found[key] if key in found else plain[key[0]] for key in keys]


def _as_on_disk(folder: Path, name: str) -> Path:
    """Accents may be composed differently in the table and on disk."""
    if name.isascii():
        return folder / name
    spellings = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    return next(filter(os.path.exists, (folder / each for each in spellings)), folder / name)


def _search(folder: Path, keys: list[tuple[str, str]], table: Path) -> dict[tuple[str, str], str]:
    """The one file for each name and split. Ids often repeat in `train/` and `test/`."""
    index: _Index = defaultdict(list)
    for path in _images_below(folder):
        for key in {_key(name := path.rpartition("/")[2]), _key(name.rpartition(".")[0])}:
            index[key].append(path)
    fits = {key: _fitting(key[0], index) for key in keys}
    with_folders = {hint for (_, hint), paths in fits.items() if hint in map(_split_of, paths)}
    found, owners = {}, dict[str, str]()
    for (name, hint), paths in fits.items():
        if hint and hint in with_folders:
            paths = [path for path in paths if _split_of(path) == hint]
        paths = [path for path in paths if "/" not in path] or paths
        if len(paths) > 1:
            raise EdgettaError(
                f"{name!r} in {table} could be any of {some(sorted(paths))}.",
                "Put the table in the folder of its pictures, or give their paths in it.",
            )
        if paths and owners.setdefault(paths[0], name) != name:
            raise EdgettaError(
                f"{owners[paths[0]]!r} and {name!r} in {table} could both be {paths[0]!r}.",
                "Give the pictures the names that they have in the table.",
            )
        if paths:
            found[name, hint] = paths[0]
    return found


def _fitting(name: str, index: _Index) -> list[str]:
    """The files that `name` may stand for."""
    if upload := _UPLOAD.fullmatch(unquote(name.partition("?")[0])):
        return index.get(_key(upload[1])) or index.get(_key(upload[2]), [])
    served = _LOCAL_FILE.fullmatch(name) or _URL.match(name)
    path = unquote(served[1]).replace("\\", "/") if served else name
    *folders, last = clean(path).removeprefix("./").split("/")
    shared = {}  # how many folders each file's path ends with that the name does too
    for file in index.get(_key(last), []):
        own = clean(file).split("/")[:-1]
        count = sum(takewhile(bool, map(eq, reversed(own), reversed(folders))))
        if served:
            fits = len({_split_of(path), _split_of(file)} - {""}) < 2
        else:  # the table and its pictures moved together, or they lie in a folder beside it
            fits = count == len(own if _ABSOLUTE.match(path) else folders) or count == len(own) > 0
        if fits:
            shared[file] = count
    most = max(shared.values(), default=0)
    return [file for file, count in shared.items() if count == most]


def _key(name: str) -> str:
    return clean(name).replace(" ", "_")  # as a web server stores an upload


def _split_of(path: str) -> str:
    return split_in(path.rpartition("/")[0])


def _images_below(root: Path) -> Iterator[str]:
    waiting, seen, entries = [""], {root.resolve()}, 0
    for prefix in waiting:
        try:
            listed = [e for e in os.scandir(root / prefix) if not e.name.startswith((".", "__"))]
        except OSError:
            continue
        if (entries := entries + len(listed)) > _MOST_ENTRIES:
            raise EdgettaError(
                f"The table's paths lead nowhere, and {root} has over {_MOST_ENTRIES:,} files to "
                "search.",
                "Put the table in the folder of its pictures, or give their paths in it.",
            )
        for entry in sorted(listed, key=lambda entry: (entry.is_symlink(), entry.name)):
            if is_image_name(entry.name):
                yield prefix + entry.name
            elif prefix.count("/") < _DEPTH and os.path.isdir(entry):  # noqa: PTH112
                if (real := Path(entry).resolve()) not in seen:
                    waiting.append(f"{prefix}{entry.name}/")
                seen.add(real)
