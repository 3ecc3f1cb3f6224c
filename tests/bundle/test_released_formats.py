"""Bundles of formats 2 and 3 as first written, with their answers. Never change either."""

import json
import re
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

import edgetta
from edgetta.bundle.manifest import Manifest
from edgetta.bundle.read import open_bundle

HERE = Path(__file__).parent
FORMATS = {name: open_bundle(HERE / name / "bundle") for name in ("format-2", "format-3")}


def fields_of(kind):
    if isinstance(kind, msgspec.inspect.StructType):
        yield from (field.encode_name for field in kind.fields)
        parts = [field.type for field in kind.fields]
    else:
        parts = [getattr(kind, name, None) for name in ("item_type", "value_type")]
        parts += getattr(kind, "types", ())
    for part in filter(None, parts):
        yield from fields_of(part)


def test_the_manual_names_every_field():
    manual = (HERE.parents[1] / "docs/bundle.md").read_text()
    names = set(fields_of(msgspec.inspect.type_info(Manifest)))
    assert {name for name in names if not re.search(rf'[`{{ "]{name}[`,}}"]', manual)} == set()


@pytest.mark.parametrize("stored", FORMATS.values(), ids=FORMATS)
def test_every_file_is_read(stored):
    read = {file.name for file in stored.manifest.files if stored.read(file)}
    assert read | {"edgetta.json"} == {path.name for path in stored.path.glob("[!.]*")}


@pytest.mark.parametrize(
    "folder, name", [(key, name) for key in FORMATS for name in FORMATS[key].manifest.policies]
)
def test_it_gives_the_recorded_answers_on_stills(folder, name):
    rows = json.loads((HERE / folder / "answers.json").read_text())[name]
    with edgetta.load(FORMATS[folder].path, "cpu", policy=name, precision="fp32") as classifier:
        found = list(map(classifier.predict, np.load(HERE / folder / "frames.npy")))
    assert [[p.label, p.passes, p.stop, p.reason] for p in found] == [row[:4] for row in rows]
    assert [p.confidence for p in found] == pytest.approx([row[4] for row in rows], abs=0.02)


def test_format_3_keeps_what_heat_maps_drift_teach_and_undo_need(tmp_path, caplog):
    bundle = edgetta.Bundle(shutil.copytree(FORMATS["format-3"].path, tmp_path / "bundle"))
    frames = np.load(HERE / "format-3/frames.npy")[:20]
    with bundle.load("cpu") as classifier, caplog.at_level("INFO", "edgetta"):
        assert classifier.explain(frames[0]).max() == 1 and "occlusion" not in caplog.text
        assert classifier.predict(frames[3].astype(np.uint16) * 16).label == "washer"
        assert classifier.stats().drift is not None
    with pytest.raises(edgetta.EdgettaError, match="was replaced after policy 'old'"):
        bundle.load("cpu", policy="old")
    bundle.undo()
    assert bundle.policies == ("default", "target")
    found = bundle.teach((frames, ["nut", "bolt", "écrou", "washer"] * 5), backend="cpu")
    assert found.earlier.images == 40 and found.old.after > 0.95
