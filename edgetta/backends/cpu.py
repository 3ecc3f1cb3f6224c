"""The CPU backend: resampling, then ONNX Runtime."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgetta.backends.protocol import check_input_size
from edgetta.bundle.manifest import FEATURES, INPUT, OUTPUT, Model, Precision
from edgetta.bundle.read import StoredBundle
from edgetta.errors import EdgettaError, brief, require
from edgetta.host import cpu_name, usable_cores
from edgetta.imaging.boxes import Regions
from edgetta.imaging.change import sample
from edgetta.imaging.filters import with_pass_order
from edgetta.imaging.frames import Frame
from edgetta.imaging.quality import Inspect, measure_quality
from edgetta.imaging.resample import make_views
from edgetta.imaging.views import CropMode, OtherViews, View, fitted_as

# Larger batches fall out of the cache and run slower per image.
_BATCH_PIXELS = 224 * 224


def session_options(threads: int | None = None) -> Any:
    """ONNX Runtime's options for a quiet session whose threads sleep between runs."""
    options = require("onnxruntime", "cpu").SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def cpu_session(graph: bytes | Path, threads: int | None = None, options: Any = None) -> Any:
    ort, options = require("onnxruntime", "cpu"), options or session_options(threads)
    try:
        return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise EdgettaError(
            f"ONNX Runtime {ort.__version__} cannot load the model ({brief(error)}).",
            "Upgrade onnxruntime, or export the model again in fp32.",
        ) from error


class CpuBackend:
    name = "cpu"
    stream: int | None = None
    batch_sizes: tuple[int, ...] = (1,)

    def __init__(
        self, bundle: StoredBundle, model: Model, precision: Precision | None, threads: int | None
    ) -> None:
        precision = precision or ("int8" if model.precision == "int8" else "fp32")
        if precision == "fp16":  # it gains nothing, and crashes ONNX Runtime on some transformers
            raise EdgettaError("fp16 is for GPUs.", "On the CPU, use precision fp32 or int8.")
        threads = threads or usable_cores()
        self._session = bundle.open_with(
            model.graphs[precision], partial(cpu_session, threads=threads)
        )
        check_input_size(bundle, model, self._session.get_inputs()[0].shape[1:])
        self._preprocessing = with_pass_order(model.preprocessing)
        self.other_sizes = model.other_sizes
        self._fit: CropMode | None = None
        self._frames: Sequence[Frame] = ()
        self.precision: Precision = precision
        self.fingerprint = f"cpu {model.graphs[precision].sha256}"
        self.details = {
            "hardware": f"{cpu_name()}, {threads} threads",
            "onnxruntime": require("onnxruntime", "cpu").__version__,
        }

    @staticmethod
    def check() -> str:
        version = require("onnxruntime", "cpu").__version__
        return f"onnxruntime {version} on {cpu_name()}, {usable_cores()} cores"

    def set_frames(
        self, regions: Regions, views: tuple[View, ...], others: OtherViews = ()
    ) -> None:
        _check_on_host(regions)
        self._frames, self._fit = regions.each(), regions.fit

    def share_frames(self, holder: "CpuBackend") -> None:
        self._frames, self._fit = holder._frames, holder._fit

    def run(
        self, views: tuple[View, ...], rows: np.ndarray, inspect: Inspect = Inspect.NOTHING
    ) -> np.ndarray:
        frames = [self._frames[row] for row in rows.tolist()]
        settings = fitted_as(self._preprocessing, self._fit, views[0].size)
        most = max(1, 3 * _BATCH_PIXELS // math.prod(settings.input_size))
        held = max(1, most // len(views))  # frames whose views are in memory at once
        outputs = [OUTPUT, FEATURES] if inspect.has_features else [OUTPUT]
        parts: list[np.ndarray] = []
        for start in range(0, len(frames), held):
            some = frames[start : start + held]
            inputs = np.empty((len(some) * len(views), *settings.input_size), np.float32)
            for index, frame in enumerate(some):
                make_views(frame, views, settings, inputs[index * len(views) :][: len(views)])
            for at in range(0, len(inputs), most):
                batch = inputs[at : at + most]
                found = self._session.run(outputs, {INPUT: batch})
                if inspect.has_quality:
                    found.append(measure_quality(batch, settings))
                parts.append(np.hstack(found) if inspect else found[0])
        logits = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return logits.reshape(len(frames), len(views), -1)

    def sample(self, regions: Regions) -> np.ndarray:
        _check_on_host(regions)
        return sample(regions)

    def release_frames(self) -> None:
        self._frames = ()

    def frame_buffer(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(shape, np.uint8)

    def close(self) -> None:
        self._session, self._frames = None, ()


def _check_on_host(regions: Regions) -> None:
    if any(frame.on_device for frame in regions.frames):
        raise EdgettaError(
            "The frame is in GPU memory, but this classifier runs on the CPU.",
            "Copy it to a numpy array, or load with backend='tensorrt' or 'cuda'.",
        )
