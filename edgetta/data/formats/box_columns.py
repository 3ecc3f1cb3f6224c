"""Which columns of a table hold a box, and what their numbers mean."""

import math
import re
from collections.abc import Callable, Sequence

from edgetta.data.formats.crops import FRACTIONS_UP_TO, StatedBox, from_size
from edgetta.data.tables import Row, header
from edgetta.errors import EdgettaError
from edgetta.text import get_logger, some

log = get_logger(__name__)

_PREFIX = re.compile(r"^(boundingbox|bndbox|bbox|box|roi|rect|bb)(es|s)?")
_UNIT = re.compile(r"(?<=.)(px|pixels?|norm|normali[sz]ed)$")
_CORNERS = [
    ("xmin", "ymin", "xmax", "ymax"),
    ("minx", "miny", "maxx", "maxy"),
    ("left", "top", "right", "bottom"),
    ("xtl", "ytl", "xbr", "ybr"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("startx", "starty", "endx", "endy"),
    ("xstart", "ystart", "xend", "yend"),
    ("topleftx", "toplefty", "bottomrightx", "bottomrighty"),
]
_CENTRES = [
    (form.format("x"), form.format("y"))
    for form in ("c{}", "{}c", "{}center", "{}centre", "center{}", "centre{}")
]
_SIZES = [("w", "h"), ("width", "height")]
_BARE = "bare"  # x, y, width and height, where x and y could be a corner or the centre
_FORMATS = {
    **dict.fromkeys(_CORNERS, "xyxy"),
    **{corners[:2] + size: "xywh" for corners in _CORNERS for size in _SIZES},
    ("bx", "by", "width", "height"): "xywh",  # ImageJ's, beside an x and a y that are the centre
    **{centre + size: "cxcywh" for centre in _CENTRES for size in _SIZES},
    **{("x", "y", *size): _BARE for size in _SIZES},
}
_COORDINATES = {name for names in _CORNERS + _CENTRES for name in names} | {"x3", "y3", "x4", "y4"}
_PACKED = ("xyxy", "xywh", "cxcywh")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(?:e[-+]?\d+)?", re.IGNORECASE)
_OUTLINE = re.compile(r"[^\d]*(\d[\d.]*[\s,;()\[\]{}'\"]+([xy]['\":= ]+)?-?){3}\d", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d?,\d{3}")
_NAME_THEM = (
    "Name them xmin,ymin,xmax,ymax or left,top,width,height or x_center,y_center,width,height"
)

Where = Callable[[Row], str]
"""A row's file and place, for a message."""


def read_boxes(head: Row, rows: Sequence[Row], where: Where) -> list[StatedBox | None] | None:
    """Each row's box, or None where its cells are empty. None if the table has no box columns."""
    names = _names(head)
    if found := _four_columns(head, names, where):
        columns, form = found
        cells = [[row.cell(column) for column in columns] for row in rows]
    elif (packed := _packed_column(head, rows, where)) is not None:
        columns, form = [packed], _PREFIX.sub("", header(head.cells[packed]))
        cells = [re.findall(r"[^\s,;()\[\]]+", row.cell(packed)) for row in rows]
    else:
        return None
    values = _numbers(cells, rows, where)
    filled = [box for box in values if box]
    in_fractions = all(max(box) <= FRACTIONS_UP_TO for box in filled)
    if len(columns) == 1 and form not in _PACKED:
        if in_fractions or all(box[2] >= box[0] and box[3] >= box[1] for box in filled):
            raise EdgettaError(
                f"{where(head)}: the numbers in {head.cells[columns[0]]!r} could be two corners, "
                "or a point and a size.",
                "Rename it: xyxy for two corners, xywh for the top left corner and the size, or "
                "cxcywh for the centre and the size.",
            )
        form = _BARE
    if form == _BARE and in_fractions and filled:
        raise EdgettaError(
            f"{where(head)}: x and y, as fractions, could be a box's corner or its centre.",
            f"{_NAME_THEM}.",
        )
    if form == _BARE:
        log.info("%s: taking a box's x and y as its top left corner.", where(head))
    sizes = _picture_columns(head, columns)
    boxes: list[StatedBox | None] = []
    for row, box in zip(rows, values, strict=True):
        if not box:
            boxes.append(None)
            continue
        corners = tuple(box) if form == "xyxy" else from_size(box, centred=form == "cxcywh")
        if corners[2] < corners[0] or corners[3] < corners[1]:
            raise EdgettaError(
                f"{where(row)}: the box {', '.join(f'{value:g}' for value in box)} ends before it "
                "starts.",
                "Correct it, or check the names of its columns.",
            )
        size = tuple(_number(row.cell(column)) for column in sizes)
        known = bool(size) and all(side > 0 for side in size) and not in_fractions
        boxes.append(StatedBox(corners, in_fractions, size if known else None, form == _BARE))
    return boxes


def check_no_other_boxes(head: Row, rows: Sequence[Row], path: int, where: Where) -> None:
    """For a table in which no box was found: its pictures must not be taken whole by mistake.

    Under any names, boxes show as four columns of numbers that differ among one picture's rows,
    and outlines as one such column with many numbers in a cell.
    """
    firsts: dict[str, Row] = {}
    suspects = {at for at, cell in enumerate(head.cells) if re.search("^b?box", header(cell))}
    for row in rows:
        if (first := firsts.setdefault(row.cell(path), row)) is not row:
            suspects.update(at for at, cell in enumerate(row.cells) if cell != first.cell(at))
    for at in sorted(suspects):
        if any(_OUTLINE.match(row.cell(at)) for row in rows):
            raise EdgettaError(
                f"{where(head)}: {head.cell(at)!r} looks like each object's outline or box, and "
                "cannot be read as one box.",
                "Put the box around each in columns xmin,ymin,xmax,ymax; or remove that column, to "
                "take each picture whole.",
            )
    columns = [
        at
        for at in sorted(suspects)
        if not any(math.isnan(_number(row.cell(at) or "0")) for row in rows)
    ]
    if len(columns) >= 4:
        raise EdgettaError(
            f"{where(head)}: the columns {some([head.cell(at) for at in columns])} look like a "
            "box, but their names do not say how.",
            f"{_NAME_THEM}; or remove them, to take each picture whole.",
        )


def _names(head: Row) -> dict[str, int]:
    """Columns by their names less any "bbox" or unit. `bbox_width` comes before `width`."""
    plain = {_UNIT.sub("", header(cell)): column for column, cell in enumerate(head.cells)}
    return plain | {_PREFIX.sub("", name): at for name, at in plain.items() if _PREFIX.match(name)}


def _four_columns(head: Row, names: dict[str, int], where: Where) -> tuple[list[int], str] | None:
    chosen = next((four for four in _FORMATS if names.keys() >= set(four)), ())
    others = _COORDINATES.intersection(names).difference(chosen)
    if chosen:  # a centre may be given too, but not a further corner
        others -= {name for centre in _CENTRES for name in centre}
    repeated = [header(cell) for cell in head.cells if header(cell) in chosen]
    if len(others) > 1 or len(repeated) > len(set(repeated)):
        shown = [head.cells[at] for at in sorted(names[name] for name in (*chosen, *others))]
        raise EdgettaError(
            f"{where(head)}: the columns {some(shown)} look like a box, but are not one box.",
            f"{_NAME_THEM}; or rename them if they are something else.",
        )
    return ([names[name] for name in chosen], _FORMATS[chosen]) if chosen else None


def _packed_column(head: Row, rows: Sequence[Row], where: Where) -> int | None:
    """The column that holds a whole box in each cell."""
    found = [
        column
        for column, name in enumerate(map(header, head.cells))
        if (name in _PACKED or re.search("box|^rois?$|^rect|^region|^coord", name))
        and any(len(_NUMBER.findall(row.cell(column))) >= 4 for row in rows)
    ]
    if len(found) > 1:
        raise EdgettaError(
            f"{where(head)}: any of {some([head.cells[at] for at in found])} could be the box.",
            "Keep one of them.",
        )
    return found[0] if found else None


def _picture_columns(head: Row, taken: list[int]) -> list[int]:
    """Those of the picture's width and height, as TensorFlow's and Roboflow's tables have."""
    for prefix in ("image", "img", ""):
        columns = head.find({f"{prefix}width"})[:1] + head.find({f"{prefix}height"})[:1]
        if len(columns) == 2 and set(columns).isdisjoint(taken):
            return columns
    return []


def _numbers(cells: list[list[str]], rows: Sequence[Row], where: Where) -> list[list[float]]:
    """Four numbers for each row, or none."""
    commas = [cell for box in cells for cell in box if "," in cell]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        row = next(row for row, box in zip(rows, cells, strict=True) if commas[0] in box)
        raise EdgettaError(
            f"{where(row)}: the comma in {commas[0]!r} could mark thousands or decimals.",
            "Save the numbers with a decimal point and no other separator.",
        )
    values = [list(map(_number, box)) if any(box) else [] for box in cells]
    for row, texts, box in zip(rows, cells, values, strict=True):
        if box and (len(box) != 4 or not all(abs(value) < 1e9 for value in box)):
            raise EdgettaError(
                f"{where(row)}: the box {some(texts)} is not four numbers.",
                "Give each box a row of its own." if len(box) > 4 else "Correct it.",
            )
    return values


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
