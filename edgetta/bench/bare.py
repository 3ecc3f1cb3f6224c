"""Timing a bare .onnx file or TensorRT plan, and what each policy's stages would cost with it."""

import math
import platform
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgetta.backends.cpu import cpu_session
from edgetta.backends.cuda.backend import describe
from edgetta.backends.cuda.driver import Gpu, call, find_device
from edgetta.backends.cuda.model import BATCH_SIZES
from edgetta.backends.cuda.ort import cuda_session
from edgetta.backends.protocol import split
from edgetta.backends.registry import why_not
from edgetta.backends.tensorrt.library import load_library
from edgetta.bench.result import system_line
from edgetta.bundle.bare import PLAN_SUFFIXES, export_advice
from edgetta.errors import EdgettaError, brief
from edgetta.host import cpu_name, usable_cores
from edgetta.policy.presets import FINE_LAYOUT, FIXED_VIEWS
from edgetta.progress import progress
from edgetta.results import Block, Grid, Result

_USUAL_SIDE = 224  # for a file that takes any size
_RUNS, _LEAST_RUNS, _SECONDS = 50, 3, 1.0  # for each batch size
_STAGES = {name: (len(views),) for name, views in FIXED_VIEWS.items()} | {"default": FINE_LAYOUT}
_ORT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(uint8)": np.uint8,
    "tensor(int8)": np.int8,
}


class _Opened(NamedTuple):
    image: tuple[int, ...]  # the input's shape, without the batch
    runs: dict[int, Callable[[], object]]  # by batch size; each waits for its end
    system: dict[str, str]


@dataclass(frozen=True, repr=False)
class BareBench(Result):
    path: Path
    image: tuple[int, ...]
    system: dict[str, str]
    milliseconds: dict[int, float]  # the median for each batch size

    @property
    def stages(self) -> dict[str, list[float]]:
        """The milliseconds of each policy's stages, each in the batches that suit it best."""

        def cost(views: int) -> float:
            sizes = sorted(self.milliseconds)
            ways = (split(views, sizes[: at + 1]) for at in range(len(sizes)))
            return min(sum(map(self.milliseconds.__getitem__, batches)) for batches in ways)

        return {name: list(map(cost, counts)) for name, counts in _STAGES.items()}

    def blocks(self) -> list[Block]:
        batches = [
            (str(size), f"{ms:.2f}", f"{ms / size:.2f}") for size, ms in self.milliseconds.items()
        ]
        policies = [
            (
                name,
                " + ".join(map(str, _STAGES[name])),
                " + ".join(f"{ms:.2f}" for ms in each),
                f"{sum(each):.2f}",
            )
            for name, each in self.stages.items()
        ]
        return [
            Grid(["batch", "median ms", "ms an image"], batches, figures=True),
            Grid(
                ["policy", "views in each stage", "ms of each stage", "ms in all"],
                policies,
                figures=True,
            ),
            f"Times are for the model alone, on inputs of shape {self.image}, with no views made. "
            "The default's later stages run only for frames that need them; these are "
            "the most that it has.",
            system_line(self.system),
            f"Accuracy needs a bundle. {export_advice(self.path)}",
        ]

    def fields(self) -> dict[str, Any]:
        return {
            "file": str(self.path),
            "input_shape": self.image,
            "system": self.system,
            "batches": [{"batch": size, "ms": ms} for size, ms in self.milliseconds.items()],
            "policies": [
                {"name": name, "views": _STAGES[name], "ms": ms} for name, ms in self.stages.items()
            ],
        }


def bench_bare(path: Path, backend: str, threads: int | None) -> BareBench:
    is_plan = path.suffix.lower() in PLAN_SUFFIXES
    suited = ("tensorrt",) if is_plan else ("cpu", "cuda")
    if backend not in ("auto", *suited):
        raise EdgettaError(
            f"A bare {path.suffix} file runs on {' or '.join(suited)}, not {backend}.",
            export_advice(path),
        )
    with _plan(path) if is_plan else _graph(path, backend, threads) as opened:
        with progress("Timing"):
            medians = {size: _median_ms(run) for size, run in opened.runs.items()}
        return BareBench(
            path, opened.image, opened.system | {"python": platform.python_version()}, medians
        )


def _median_ms(run: Callable[[], object]) -> float:
    run()
    marks = [time.perf_counter()]
    while len(marks) <= _LEAST_RUNS or (len(marks) <= _RUNS and marks[-1] - marks[0] < _SECONDS):
        run()
        marks.append(time.perf_counter())
    return 1000 * float(np.median(np.diff(marks)))


def _noise(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32).astype(dtype)


@contextmanager
def _graph(path: Path, backend: str, threads: int | None) -> Iterator[_Opened]:
    if backend == "cuda" or (backend == "auto" and not why_not("cuda")):
        system = {"backend": "cuda", **describe(find_device())}
        session = cuda_session(path, threads, {})
    else:
        system = {
            "backend": "cpu",
            "hardware": f"{cpu_name()}, {threads or usable_cores()} threads",
        }
        session = cpu_session(path, threads)
    given = session.get_inputs()
    if len(given) != 1 or len(given[0].shape) != 4 or given[0].type not in _ORT_TYPES:
        raise EdgettaError(
            f"{path} must take one batch of images, but takes "
            f"{[(each.type, each.shape) for each in given]}."
        )
    batch, *sides = (side if isinstance(side, int) and side > 0 else 0 for side in given[0].shape)
    stated = [
        int(side)
        for side in re.findall(
            r"\d{1,4}", session.get_modelmeta().custom_metadata_map.get("imgsz", "")
        )
    ]
    height, width = (stated * 2 or [_USUAL_SIDE] * 2)[:2]
    usual = (height, width, 3) if sides[2] in (1, 3) else (3, height, width)
    image = tuple(side or default for side, default in zip(sides, usual, strict=True))
    runs: dict[int, Callable[[], object]] = {}
    for size in (batch,) if batch else BATCH_SIZES:
        inputs = {given[0].name: _noise((size, *image), _ORT_TYPES[given[0].type])}
        try:
            session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            if runs:  # a batch of 1 is built into its layers
                break
            raise EdgettaError(
                f"{path} fails on inputs of shape {(size, *image)} ({brief(error)}).",
                export_advice(path),
            ) from error
        runs[size] = partial(session.run, None, inputs)
    yield _Opened(image, runs, system)


@contextmanager
def _plan(path: Path) -> Iterator[_Opened]:
    if obstacle := why_not("tensorrt"):
        raise EdgettaError(
            f"{path} is a TensorRT plan, and TensorRT cannot run here. {obstacle.cause}",
            obstacle.fix,
        )
    library, device = load_library(), find_device()
    trt, need = library.trt, library.need
    with closing(Gpu(device)) as gpu, gpu.current():
        held = [
            library.start("Runtime")
        ]  # then its engine and its context; a list frees its last first
        gpu.defer(held.clear)
        held.append(
            need(
                held[0].deserialize_cuda_engine(path.read_bytes()),
                f"load {path}",
                "Build it again on this GPU, with this TensorRT.",
            )
        )
        names = list(map(held[1].get_tensor_name, range(held[1].num_io_tensors)))
        inputs = [name for name in names if held[1].get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        if len(inputs) != 1:
            raise EdgettaError(f"{path} must take one batch of images, but takes {inputs}.")
        (least, *_), (_, *image), (most, *_) = held[1].get_tensor_profile_shape(inputs[0], 0)
        held.append(need(held[1].create_execution_context(), "make a context"))
        need(held[2].set_input_shape(inputs[0], (most, *image)), "set the input's shape")
        for name in names:  # room for any type, with zeros in it
            size = 8 * max(1, math.prod(held[2].get_tensor_shape(name)))
            call(
                "cuMemcpyHtoDAsync",
                address := gpu.allocate(size),
                (zeros := np.zeros(size, np.uint8)).ctypes.data,
                zeros.nbytes,
                gpu.stream,
            )
            gpu.wait()
            need(held[2].set_tensor_address(name, address), f"bind {name}")

        def run(size: int) -> None:
            need(held[2].set_input_shape(inputs[0], (size, *image)), "set the input's shape")
            need(held[2].execute_async_v3(int(gpu.stream)), "run the plan")
            gpu.wait()

        sizes = sorted({least, most, *(size for size in BATCH_SIZES if least < size < most)})
        system = {"backend": "tensorrt", **describe(device), "library": library.name}
        yield _Opened(tuple(image), {size: partial(run, size) for size in sizes}, system)
