"""YOLO: a text file for each picture, with a line of fractions for each object."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgetta.data.formats.annotations import Annotation, warn_left_out
from edgetta.data.formats.crops import FRACTIONS_UP_TO, StatedBox, around, from_size
from edgetta.data.formats.pictures import find_pictures
from edgetta.data.names import check_class_count
from edgetta.data.splits import PARTS, split_name
from edgetta.data.tables import read_text
from edgetta.errors import EdgettaError
from edgetta.imaging.files import find_images, is_image_name, list_folder
from edgetta.text import get_logger, some

log = get_logger(__name__)

CLASSES = "classes.txt"
_SETTINGS = ("data.yaml", "data.yml", "dataset.yaml")
_MOST_BYTES = 4 << 20  # of any one of its text files, but a list of pictures
_POSES_FROM = 0.25  # of the lines; many poses have a size that happens to lie in their box
_SAY_KEYPOINTS = "give 'kpt_shape' and 'names' in a data.yaml."


def yolo_file(folder: Path) -> Path | None:
    """The file that names the classes, if `folder` is a YOLO set."""
    places = [folder / name for name in (*_SETTINGS, CLASSES, f"labels/{CLASSES}")]
    found = next((place for place in places if place.is_file()), None)
    if found is None or (folder / "labels").is_dir() or any(folder.glob("*/labels/")):
        return found
    pictures = (entry for entry in list_folder(folder) if is_image_name(entry.name))
    return found if any(file.with_suffix(".txt").is_file() for file in pictures) else None


def read_yolo(path: Path, only: Path | None = None) -> list[Annotation]:
    """`path` is the data.yaml or the classes.txt. `only` is a folder to take in place of all."""
    root, settings = path.absolute().parent, {}
    if path.name == CLASSES:
        root = root.parent if root.name == "labels" else root
        names = [line.strip() for line in read_text(path, _MOST_BYTES).rstrip().split("\n")]
    else:
        settings = _settings(path)
        names = _names(settings.get("names"), path)
    check_class_count(len(names), path)
    if only:
        pictures = [(file, "") for file in find_images([only.absolute()])]
    else:
        pictures = list(_listed(settings, path)) or _below(root)
    missing = dict.fromkeys(str(file) for file, _ in pictures if not file.is_file())
    warn_left_out(list(missing), path, "cannot be found", "picture(s)")
    found = [
        (file, split, list(_objects(file, names, has_keypoints="kpt_shape" in settings)))
        for file, split in pictures
        if str(file) not in missing
    ]
    _check_no_keypoints([values for _, _, objects in found for _, values in objects], path)
    if empty := sum(not objects for _, _, objects in found):
        log.info("%d of the %d pictures of %s have no box.", empty, len(found), path)
    return [
        Annotation(
            Path(os.path.relpath(file, root)).as_posix(), file, label, _box(values), split=split
        )
        for file, split, objects in found
        for label, values in objects
    ]


def _settings(path: Path) -> dict[str, Any]:
    import yaml  # few sets need it

    try:  # the base loader keeps every value as text, so a class may be called "no" or "007"
        settings = yaml.load(read_text(path, _MOST_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        why = " ".join(str(error).split())[:300]
        raise EdgettaError(f"{path} cannot be read as YAML: {why}") from error
    return settings if isinstance(settings, dict) else {}


def _names(names: Any, path: Path) -> list[str]:
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise EdgettaError(
            f"{path} does not name its classes.", "Give 'names': a list, or names numbered from 0."
        )
    return names


def _listed(settings: dict[str, Any], path: Path) -> Iterator[tuple[Path, str]]:
    """The pictures of each part that a data.yaml lists, as folders or in text files."""
    folder, missing, found = path.absolute().parent, [], False
    for key, entries in settings.items():
        if (split := split_name(key)) not in PARTS or entries in ("", "null", "~"):
            continue
        for entry in entries if isinstance(entries, list) else [entries]:
            place = _place(folder, settings.get("path"), entry)
            if place is None:
                missing.append(entry if isinstance(entry, str) else key)
                continue
            found = True
            if place.is_dir():
                files = find_images([place])
            else:
                lines = filter(None, map(str.strip, read_text(place).split("\n")))
                files = find_pictures(place, list(lines))
            yield from ((file, split) for file in files)
    if missing and not found:
        raise EdgettaError(
            f"{path} lists {some(missing)}, which cannot be found.",
            "Give them as paths from its own folder.",
        )
    if missing:
        log.warning("%s lists %s, which cannot be found.", path, some(missing))


def _place(folder: Path, root: Any, entry: Any) -> Path | None:
    """Where Ultralytics would look, and then the same place in a set that has moved."""
    if not isinstance(entry, str):
        return None
    entry = entry.replace("\\", "/")
    base = folder / root.replace("\\", "/") if isinstance(root, str) else folder
    parts = entry.split("/")
    tails = ["/".join(parts[start:]) for start in range(1, len(parts) - 1)]
    places = [base / entry, folder / entry, folder / entry.removeprefix("../")]
    places += [folder / tail for tail in tails]
    return next((place for place in places if os.path.exists(place)), None)  # noqa: PTH110


def _below(root: Path) -> list[tuple[Path, str]]:
    """Every picture, with the part that a folder on its way names."""
    found = []
    for file in find_images([root]):
        folders = map(split_name, file.relative_to(root).parts[:-1])
        found.append((file, next((name for name in folders if name in PARTS), "")))
    return found


def _objects(
    picture: Path, names: list[str], has_keypoints: bool
) -> Iterator[tuple[str, list[float]]]:
    """From the text file under the nearest `labels` in place of `images`, or beside the picture."""
    before, images, after = picture.as_posix().rpartition("/images/")
    places = [Path(f"{before}/labels/{after}")] * bool(images) + [picture]
    file = next(filter(os.path.isfile, (place.with_suffix(".txt") for place in places)), None)
    for number, line in enumerate(read_text(file, _MOST_BYTES).split("\n") if file else [], 1):
        if not line.strip():
            continue
        try:
            index, *values = map(float, line.split())
        except ValueError:
            index, values = -1, []
        values = values[:4] if has_keypoints else values
        is_outline = len(values) >= 6 and len(values) % 2 == 0
        if not (len(values) == 4 or is_outline) or not all(
            abs(v) <= FRACTIONS_UP_TO for v in values
        ):
            raise EdgettaError(
                f"{file}, line {number}: {some([line])} is not a class's index and then a box or "
                "an outline, in fractions of the picture.",
                "Write: index, centre x, centre y, width, height. If keypoints follow, "
                + _SAY_KEYPOINTS,
            )
        if not (0 <= index < len(names) and index.is_integer() and names[int(index)]):
            raise EdgettaError(
                f"{file}, line {number}: class {index:g} is not one of the {len(names)} that the "
                "set names, which are numbered from 0."
            )
        yield names[int(index)], values


def _box(values: list[float]) -> StatedBox:
    corners = around(values[::2], values[1::2]) if len(values) > 4 else from_size(values, True)
    return StatedBox(corners, in_fractions=True)


def _check_no_keypoints(lines: list[list[float]], path: Path) -> None:
    """A box and its keypoints can pass for an outline, whose second point would be the box's size.

    They show as lines of one length with every third number a flag, or with all their points but
    that one inside the box. A keypoint that is out of sight is written as 0, 0.
    """
    if len({len(line) for line in lines}) != 1 or len(lines[0]) == 4:
        return
    points = np.array(lines).reshape(len(lines), -1, 2)
    keypoints = points[:, 2:].reshape(len(lines), -1)
    flags = keypoints[:, 2::3]
    is_inside = (abs(points - points[:, :1]) <= points[:, 1:2] / 2).all(axis=2)
    fits = (is_inside | ~points.any(axis=2))[:, 2:].all(axis=1) & ~is_inside[:, 1]
    if (keypoints.shape[1] % 3 == 0 and np.isin(flags, (0, 1)).all()) or fits.mean() > _POSES_FROM:
        raise EdgettaError(
            f"The labels of {path} look like boxes with keypoints, but it does not say so.",
            f"If they are, {_SAY_KEYPOINTS} If they are outlines, write the box around each.",
        )
