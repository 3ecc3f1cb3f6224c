"""Two tools' own lists of labelled images: Roboflow's _classes.csv, and Caffe's."""

import re
from pathlib import Path

from edgetta.data.listing import Listing
from edgetta.data.names import check_class_count, clean
from edgetta.data.tables import DELIMITERS, Row, image_beside, read_rows, read_text
from edgetta.errors import EdgettaError
from edgetta.imaging.files import is_image_name
from edgetta.text import get_logger, some

log = get_logger(__name__)

ROBOFLOW = "_classes.csv"
_UNLABELLED = "Unlabeled"  # Roboflow's column for images in no class


def roboflow_classes(path: Path) -> list[str]:
    return [
        clean(name) for name in _columns(read_text(path), path)[0].cells[1:] if name != _UNLABELLED
    ]


def list_roboflow(text: str, path: Path) -> Listing:
    """A file name, and then a 0 or a 1 for each class."""
    (head, *rows), names, labels, others = _columns(text, path), [], [], []
    for row in rows:
        if len(row.cells) != len(head.cells) or not set(row.cells[1:]) <= {"0", "1"}:
            raise EdgettaError(
                f"{path}, line {row.line}: {some(row.cells)} is not a file name, and a 0 "
                "or a 1 for each class."
            )
        marked = [
            name
            for name, cell in zip(head.cells[1:], row.cells[1:], strict=True)
            if cell == "1" and name != _UNLABELLED
        ]
        if len(marked) == 1:
            names.append(row.cells[0])
            labels.append(clean(marked[0]))
        else:
            others.append(f"line {row.line}")
    if others:
        log.warning(
            "Left out %d row(s) of %s that have no class or several: %s",
            len(others),
            path,
            some(others),
        )
    return Listing(list(map(clean, names)), labels, image_beside(path, names))


def is_like_roboflow(text: str, path: Path) -> bool:
    head, _, rest = text[: 1 << 16].strip().partition("\n")
    return path.name == ROBOFLOW or bool(
        re.match(r'"?filename"?[,;]', head, re.IGNORECASE)
        and not re.search(r"label|class|group", head.replace(_UNLABELLED, ""), re.IGNORECASE)
        and re.match(r"[^,;\n]+([,;] *[01]){2,}\s*(\n|$)", rest)
    )


def _columns(text: str, path: Path) -> list[Row]:
    first = text.lstrip().partition("\n")[0]
    rows = list(read_rows(text, max(DELIMITERS, key=first.count), path))
    if not rows or len(rows[0].cells) < 2:
        raise EdgettaError(f"{path} must begin with a row that has 'filename' and the classes.")
    return rows


def list_caffe(text: str, path: Path) -> Listing | None:
    """Lines of a path, a space and a class's index. None for any other text."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    names, indices = [], []
    for number, line in lines:
        name, _, index = line.strip().rpartition(" ")
        if is_image_name(name.strip()) and index.isdecimal() and len(index) < 10:
            names.append(name.strip())
            indices.append(int(index))
        elif names:
            raise EdgettaError(
                f"{path}, line {number}: {some([line])} is not a path, a space and a class's index."
            )
        else:
            return None
    check_class_count(count := max(indices, default=0) + 1, path)
    classes = list(map(str, range(count)))
    return Listing(
        list(map(clean, names)),
        list(map(str, indices)),
        image_beside(path, names),
        classes=classes,
        unnamed=True,
    )
