import json
import shlex

import onnx
import pytest

from edgetta.backends.cuda.model import BATCH_SIZES
from edgetta.bench.bare import BareBench
from tests.backends.cuda.fixtures import PACKAGES, emulator, host_kernels, trt
from tests.support import make_graph, run_cli

__all__ = ["emulator", "host_kernels", "trt"]


def timed(capsys, path):
    result = run_cli(capsys, "bench", "--engine", path, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(("batch", "sizes"), [(None, BATCH_SIZES), (4, (4,))])
def test_an_onnx_file_is_timed_at_the_batches_that_it_takes(tmp_path, capsys, batch, sizes):
    model = onnx.load_from_string(make_graph())
    if batch:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = batch
    onnx.save(model, tmp_path / "theirs.onnx")
    found = timed(capsys, tmp_path / "theirs.onnx")
    assert [row["batch"] for row in found["batches"]] == list(sizes) and found["input_shape"] == [
        3,
        16,
        16,
    ]
    assert {row["name"]: sum(row["views"]) for row in found["policies"]}["ten-crop"] == 10


@pytest.mark.parametrize("trt", PACKAGES, indirect=True)
def test_a_plans_calls_fit_the_real_bindings(tmp_path, capsys, trt, monkeypatch):
    monkeypatch.setattr("edgetta.backends.tensorrt.library.Library.supports", lambda *_: True)
    (tmp_path / "theirs.engine").write_bytes(make_graph())
    assert [row["batch"] for row in timed(capsys, tmp_path / "theirs.engine")["batches"]] == [
        1,
        2,
        4,
        6,
        10,
    ]


def test_a_stage_costs_its_cheapest_split(tmp_path):
    assert BareBench(tmp_path, (), {}, {1: 1.0, 4: 1.5, 16: 9.0}).stages["ten-crop"] == [4.5]
    assert BareBench(tmp_path, (), {}, {8: 2.0}).stages["default"] == [2.0] * 6


@pytest.mark.parametrize(
    "command",
    ["bench --data val", "calibrate --data val", "info", "build", "predict docs/accuracy.png"],
)
@pytest.mark.parametrize(
    ("name", "source"), [("my $net.onnx", "my $net.onnx"), ("a.plan", "a.onnx")]
)
def test_any_other_use_gets_the_export_line(tmp_path, capsys, command, name, source):
    (tmp_path / name).write_bytes(make_graph())
    result = run_cli(capsys, *command.split(), "--engine", tmp_path / name)
    words = shlex.split(result.err.partition("Run: ")[2])
    assert result.code == 1 and words[:4] == ["edgetta", "export", str(tmp_path / source), "-o"]
