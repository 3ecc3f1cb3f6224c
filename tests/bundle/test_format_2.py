"""A format-2 bundle as it was first written, with the answers that it gave. Never change either."""

import json
from pathlib import Path

import numpy as np
import pytest
from msgspec import Struct
from msgspec.structs import asdict

import edgetta
from edgetta.bundle.manifest import _ADDED_IN_FORMAT_2
from edgetta.bundle.read import open_bundle

FIXTURE = Path(__file__).parent / "format-2"
ANSWERS = json.loads((FIXTURE / "answers.json").read_text())
STORED = open_bundle(FIXTURE / "bundle")


def fields_set_in(value):
    if isinstance(value, Struct):
        yield from ((type(value), name) for name, item in asdict(value).items() if item)
        value = asdict(value)
    if isinstance(value, dict | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from fields_set_in(item)


def test_it_uses_every_new_field_and_the_manual_names_each():
    added = {(kind, name) for kind, names in _ADDED_IN_FORMAT_2.items() for name in names}
    assert added - set(fields_set_in(STORED.manifest)) == set()
    manual = (FIXTURE.parents[2] / "docs/bundle.md").read_text()
    assert [name for _, name in added if f"`{name}`" not in manual] == []


def test_every_file_is_read():
    read = {file.name for file in STORED.manifest.files if STORED.read(file)}
    assert read | {"edgetta.json"} == {path.name for path in STORED.path.iterdir()}


@pytest.mark.parametrize("name", ANSWERS)
def test_it_gives_the_recorded_answers(name):
    policy, _, streamed = name.partition(" ")
    with edgetta.load(STORED.path, "cpu", policy=policy, precision="fp32") as classifier:
        found = list(
            map(
                (classifier.stream() if streamed else classifier).predict,
                np.load(FIXTURE / "frames.npy"),
            )
        )
    assert [[p.label, p.passes, p.stop, p.reason] for p in found] == [
        row[:4] for row in ANSWERS[name]
    ]
    assert [p.confidence for p in found] == pytest.approx(
        [row[4] for row in ANSWERS[name]], abs=0.02
    )
