import errno
import itertools
import json
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import edgetta
from edgetta.bundle.read import StoredBundle, open_bundle
from edgetta.bundle.write import amend, describe, update
from tests.support import make_bundle, make_graph, make_images

FIXTURE = Path(__file__).parent / "format-1"


@pytest.fixture
def bundle(calibrated, tmp_path):
    return shutil.copytree(calibrated, tmp_path / "copy")


def edit(bundle, change):
    manifest = json.loads((bundle / "edgetta.json").read_text())
    change(manifest)
    (bundle / "edgetta.json").write_text(json.dumps(manifest))


def first_stage(manifest):
    return manifest["policies"]["default"]["policy"]["stages"][0]


def settings(manifest):
    return manifest["models"]["main"]["preprocessing"]


def swap_model(folder, seed=1):
    graph = make_graph(seed=seed)
    file = describe("model.onnx", graph)

    def change(old):
        return replace(old, models={"main": replace(old.main, graphs={"fp32": file})}, policies={})

    update(folder, change, {file: graph})


def read_whole(folder):
    opened = open_bundle(folder)
    return {file.name: opened.read(file) for file in opened.manifest.files}


def test_every_file_of_a_format_1_bundle_is_read():
    on_disk = {path.name for path in (FIXTURE / "bundle").iterdir()}
    assert {"edgetta.json", *read_whole(FIXTURE / "bundle")} == on_disk


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "not a bundle"),
        (lambda b: (b / "model.onnx").unlink(), "cannot read"),
        (lambda b: (b / "model.onnx").write_bytes(make_graph(seed=1)), "plans and policies"),
        (lambda b: (b / "edgetta.json").write_text("{"), "damaged"),
        (lambda b: edit(b, lambda m: m.update(format_version=99, labels=0)), "Upgrade"),
        (lambda b: edit(b, lambda m: m["labels"].pop()), "3 labels"),
        (lambda b: edit(b, lambda m: first_stage(m).update(temprature=3)), "not know.*temprature"),
        (lambda b: edit(b, lambda m: first_stage(m)["views"][0].update(flop=1)), "not know.*flop"),
        (lambda b: edit(b, lambda m: m.update(label=[])), "not know.*label"),
        (lambda b: edit(b, lambda m: settings(m).update(input_size=[3, 9, 9])), "input_size"),
        (lambda b: edit(b, lambda m: m["policies"]["default"].update(model_sha256="")), "changed"),
        (lambda b: edit(b, lambda m: m["models"]["main"]["probes"].update(name="../x")), "probes"),
        (lambda b: edit(b, lambda m: m["models"]["main"]["probes"].update(name="/x")), "probes"),
    ],
)
def test_damage_gives_one_clear_error(bundle, damage, words):
    damage(bundle)
    with pytest.raises(edgetta.EdgettaError, match=words):
        edgetta.load(bundle, "cpu").predict(make_images(1)[0][0])


def test_a_target_is_not_claimed_in_a_precision_that_it_was_not_certified_in(bundle):
    edit(bundle, lambda m: m["policies"]["default"].update(precision="int8"))
    edit(bundle, lambda m: m["policies"]["default"]["policy"].update(target_accuracy=0.9))
    with pytest.raises(edgetta.EdgettaError, match="int8"):
        edgetta.load(bundle, "cpu")


def test_a_policy_fitted_in_another_precision_is_warned_of(bundle, caplog):
    edit(bundle, lambda m: m["policies"]["default"].update(precision="int8"))
    edgetta.load(bundle, "cpu").close()
    assert "fitted in int8 but runs in fp32" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_writer_killed_at_any_step_leaves_the_old_bundle_or_the_new(calibrated, tmp_path):
    seen = set()
    for step in itertools.count():
        folder = shutil.copytree(calibrated, tmp_path / str(step))
        if not (child := os.fork()):
            calls = itertools.count()
            for owner, name in (os, "fsync"), (Path, "replace"), (Path, "unlink"):
                real = getattr(owner, name)

                def dying(*args, real=real, calls=calls, step=step, **options):
                    return os._exit(9) if next(calls) == step else real(*args, **options)

                setattr(owner, name, dying)
            try:
                swap_model(folder)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        seen.add(read_whole(folder)["model.onnx"])
        swap_model(folder)  # the next writer tidies up
        assert (folder / "model.onnx").read_bytes() == make_graph(seed=1)
        assert not list(folder.glob(".edgetta-*"))
        if not killed:
            break
    assert step >= 5 and seen == {make_graph(), make_graph(seed=1)}


def test_a_full_disk_leaves_the_bundle_as_it_was(bundle, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = read_whole(bundle)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(edgetta.EdgettaError, match="No space left"):
        swap_model(bundle)
    assert read_whole(bundle) == before and not list(bundle.glob(".edgetta-*"))


def test_writers_at_once_all_land(bundle):
    opened = open_bundle(bundle)

    def add(name):
        file = describe(f"{name}.bin", name.encode())
        fitted = replace(opened.manifest.policies["default"], images=file)
        amend(
            opened,
            lambda m: replace(m, policies={**m.policies, name: fitted}),
            {file: name.encode()},
        )

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, "abcdef"))
    assert set(open_bundle(bundle).manifest.policies) == {"default", *"abcdef"}
    assert read_whole(bundle)["c.bin"] == b"c"


def test_work_on_a_replaced_model_is_not_saved(bundle):
    opened = open_bundle(bundle)
    swap_model(bundle)
    with pytest.raises(edgetta.EdgettaError, match="changed while"):
        amend(opened, lambda manifest: manifest, {})


def test_a_folder_of_other_files_is_never_written_to(tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(edgetta.EdgettaError, match="not a bundle"):
        make_bundle(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "damage", [{"stress_mean": math.nan}, {"model_sha256": "\udcff"}, "policy"]
)
def test_a_manifest_that_would_not_read_back_is_not_committed(bundle, damage):
    opened = open_bundle(bundle)
    fitted = opened.manifest.policies["default"]
    if damage == "policy":  # it would be written as null, and so accept every answer
        damage = {"policy": replace(fitted.policy, accept_above=math.nan)}
    with pytest.raises(edgetta.EdgettaError, match="would not read back"):
        amend(opened, lambda m: replace(m, policies={"x": replace(fitted, **damage)}), {})
    assert open_bundle(bundle) == opened


def test_a_load_that_meets_a_writer_gets_the_new_model(bundle, monkeypatch):
    open_with, seeds = StoredBundle.open_with, [1, 0, 1]

    def overtaken(self, file, opener):
        if seeds:
            swap_model(bundle, seeds.pop())
        return open_with(self, file, opener)

    monkeypatch.setattr(StoredBundle, "open_with", overtaken)
    with edgetta.load(bundle, "cpu") as classifier:
        assert classifier.predict(make_images(1)[0][0]).passes == 1 and not seeds


def test_a_model_that_is_swapped_after_its_hash_is_not_run(bundle):
    stored = open_bundle(bundle)

    def swapping(graph):
        (bundle / "other").write_bytes(make_graph(seed=1))
        (bundle / "other").replace(graph)

    with pytest.raises(edgetta.EdgettaError, match="has changed since"):
        stored.open_with(stored.manifest.main.graphs["fp32"], swapping)


def test_a_copy_made_of_links_is_calibrated_and_its_source_is_untouched(bundle, val_set, tmp_path):
    (bundle / ".edgetta.lock").touch()
    before = {path: path.read_bytes() for path in bundle.iterdir()}
    linked = shutil.copytree(bundle, tmp_path / "linked", copy_function=os.symlink)
    edgetta.Bundle(linked).calibrate(val_set, policy="temperature")
    assert {path: path.read_bytes() for path in bundle.iterdir()} == before
    assert len(open_bundle(linked).manifest.policies["default"].policy.stages) == 1


def test_another_users_lock_file_is_replaced(bundle, monkeypatch):
    lock = bundle / ".edgetta.lock"
    lock.write_text("theirs")

    def theirs(path):  # modes do not stop root
        return Path(path) == lock and lock.exists() and lock.read_text() == "theirs"

    def guarded(path, *arguments, real=os.open, **options):
        if theirs(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, "open", guarded)
    monkeypatch.setattr(os, "access", lambda path, _: not theirs(path))
    swap_model(bundle)
    assert read_whole(bundle)["model.onnx"] == make_graph(seed=1)


@pytest.mark.parametrize("order", [None, "across-first", "down-first-if-tall"])
def test_a_recorded_pass_order_gives_the_same_answers_on_any_pillow(tmp_path, monkeypatch, order):
    folder = make_bundle(tmp_path, crop_mode="squash", interpolation="lanczos", pass_order=order)
    portrait = (
        np.random.default_rng(0).integers(0, 2, (16, 3, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    )
    answers = []
    for version in "9.0.1", "13.0.0":
        monkeypatch.setattr("PIL.__version__", version)
        answers.append(edgetta.load(folder, "cpu").predict(255 * portrait).probs)
    assert np.array_equal(*answers) == (order is not None)
