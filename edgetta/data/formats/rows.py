"""The one reader of tables: a header and rows to annotations, whichever file they came from."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from edgetta.data.formats.annotations import Annotation, warn_left_out
from edgetta.data.formats.box_columns import Where, check_no_other_boxes, read_boxes
from edgetta.data.formats.pictures import find_pictures
from edgetta.data.names import check_not_too_many, loose
from edgetta.data.review import BY_MODEL, as_text, unescape
from edgetta.data.splits import PARTS, split_name
from edgetta.data.tables import LABEL_HEADERS, Row, header
from edgetta.errors import EdgettaError
from edgetta.text import some

PATH_HEADERS = {"path", "paths"} | {
    kind + word
    for kind in ("file", "image", "img", "imagefile", "photo")
    for word in ("", "s", "name", "path")
}
ID_HEADERS = {"imageid", "imgid", "fileid", "idcode", "id"}
LABEL_ID_HEADERS = {"classid", "labelid", "categoryid"}
GROUP_HEADERS = {"group", "groups", "groupid", "groupname"}
SPLIT_HEADERS = {"split", "splits", "splitname", "datasplit"}
_MAY_BE_SPLIT = {"set", "subset", "dataset", "partition", "phase", "usage"}
_FLAGS = {  # a yes or a no for each row, as fastai's is_valid: the part for each
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("train", "test")),
    "istest": ("test", "train"),
}
_YES, _NO = ("true", "1", "yes"), ("false", "0", "no")
_MOST_FIELDS = 1000


def read_table(
    head: Row, body: Iterable[Row], source: Path, unit: str = "line"
) -> list[Annotation]:
    """`unit` is what a row's number counts."""

    def where(row: Row) -> str:
        return f"{source}, {unit} {row.line}"

    path = _column(head, "path", where, PATH_HEADERS, ID_HEADERS - {"id"}, {"id"})
    label = _column(head, "label", where, LABEL_HEADERS, LABEL_ID_HEADERS)
    if path is None or label is None:
        raise EdgettaError(
            f"{source} has no {'path' if path is None else 'label'} among {some(head.cells)}.",
            "Name the columns 'path' and 'label', and optionally 'group'.",
        )
    rows, unlabelled, spellings = [], [], set()
    for row in body:
        if row.cell(path) and row.cell(label):
            rows.append(row)
            spellings.add(row.cell(label))
            check_not_too_many(len(spellings), source)
        else:
            unlabelled.append(f"{unit} {row.line}")
    warn_left_out(unlabelled, source, "lack a path or a label")
    boxes = read_boxes(head, rows, where) if rows else None
    if boxes is None:
        check_no_other_boxes(head, rows, path, where)
    else:
        bare = [f"{unit} {row.line}" for row, box in zip(rows, boxes, strict=True) if not box]
        warn_left_out(bare, source, "lack a box")
        rows = [row for row, box in zip(rows, boxes, strict=True) if box]
        boxes = [box for box in boxes if box]
    taken = path, label, *head.find(LABEL_HEADERS | {"modellabel"})
    split, splits = _splits(head, rows, taken, where)
    group = _column(head, "group", where, GROUP_HEADERS)
    labels, numbers = _names_and_numbers(head, rows, label)
    if marks := head.find({"labelledby"}):  # `predict --csv` wrote it
        labels = list(map(unescape, labels))
    elif split is not None:  # `edgetta split` may have
        labels = [unescape(name) if as_text(unescape(name)) == name else name for name in labels]
    files = find_pictures(source, [row.cell(path) for row in rows], splits)
    return [
        Annotation(
            name=row.cell(path).replace("\\", "/"),
            file=files[at],
            label=labels[at],
            box=boxes[at] if boxes else None,
            group=None if group is None or group == split else loose(row.cell(group)),
            split=splits[at],
            number=numbers[at],
            unchecked=bool(marks)
            and row.cell(marks[0]) == BY_MODEL
            and unescape(row.cell(marks[0] + 1)) == labels[at],
        )
        for at, row in enumerate(rows)
    ]


def read_records(
    records: Sequence[tuple[int, Mapping[str, Any]]], source: Path, unit: str
) -> list[Annotation]:
    """`read_table`, for numbered rows that each name their own fields."""
    if not records:
        return []
    names = list(dict.fromkeys(name for _, record in records for name in record))
    if len(names) > _MOST_FIELDS:
        raise EdgettaError(f"{source} has more fields than the limit of {_MOST_FIELDS:,}.")

    def cells(record: Mapping[str, Any]) -> list[str]:
        return ["" if record.get(name) is None else str(record[name]).strip() for name in names]

    body = (Row(number, cells(record)) for number, record in records)
    return read_table(Row(records[0][0], names), body, source, unit)


def _column(head: Row, name: str, where: Where, *choices: Collection[str]) -> int | None:
    """The one column with a header of the first of `choices` that any column has."""
    found = next(filter(None, map(head.find, choices)), list[int]())
    found = [column for column in found if header(head.cells[column]) == name] or found
    spelt = [column for column in found if header(head.cells[column]).endswith("name")]
    if name == "label" and len(spelt) == 1:
        found = spelt
    if len(found) > 1:
        raise EdgettaError(
            f"{where(head)}: any of {some([head.cells[column] for column in found])} "
            f"could be the {name} column.",
            f"Name just one of them {name!r}.",
        )
    return found[0] if found else None


def _splits(
    head: Row, rows: list[Row], taken: Collection[int], where: Where
) -> tuple[int | None, list[str]]:
    """The column that its header or its values show to hold the split, and each row's split."""
    named, found = _column(head, "split", where, SPLIT_HEADERS), {}
    for column in set(range(len(head.cells))).difference(taken) if named is None else [named]:
        name, parts = header(head.cells[column]), dict[str, str]()
        flags = dict.fromkeys(_YES, _FLAGS[name][0]) if name in _FLAGS else {}
        flags |= dict.fromkeys(_NO, _FLAGS[name][1]) if name in _FLAGS else {}
        for cell in dict.fromkeys(row.cell(column) for row in rows):
            parts[cell] = flags.get(loose(cell)) or split_name(cell)
            if named is None and len(parts) > 20:
                break
        known = set(parts.values()).intersection(PARTS)
        is_plain = name in _MAY_BE_SPLIT and known and known >= set(parts.values()) - {""}
        if named is not None or (len(parts) <= 20 and (len(known) > 1 or is_plain)):
            found[column] = parts
    if len(found) > 1:
        raise EdgettaError(
            f"{where(head)}: any of {some([head.cells[column] for column in sorted(found)])} could "
            "be the split column.",
            "Name just one of them 'split'.",
        )
    for column, parts in found.items():
        return column, [parts[row.cell(column)] for row in rows]
    return None, [""] * len(rows)


def _names_and_numbers(head: Row, rows: list[Row], label: int) -> tuple[list[str], list[str]]:
    """Each row's label. Where it is a number and another column spells it out, that is taken."""
    labels = [row.cell(label) for row in rows]
    if all(loose(label).isdecimal() for label in set(labels)):
        for column in head.find(LABEL_HEADERS | {"name"}):
            names = [row.cell(column) for row in rows]
            spelt = all(names) and not all(loose(name).isdecimal() for name in set(names))
            matched = {(loose(name), label) for name, label in set(zip(names, labels, strict=True))}
            if spelt and len(matched) == len(set(map(loose, set(names)))) == len(set(labels)):
                return names, labels
    return labels, [""] * len(rows)
