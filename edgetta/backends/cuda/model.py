"""A model on the GPU with fixed buffers, and the check of its answers against the probes."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from edgetta.backends.cuda.driver import Gpu, Readback, call
from edgetta.backends.protocol import split
from edgetta.bundle.manifest import FEATURES, OUTPUT, Model, Precision
from edgetta.bundle.probes import logits_name, probe_inputs
from edgetta.bundle.read import StoredBundle
from edgetta.errors import EdgettaError
from edgetta.imaging.views import Size, size_name

BATCH_SIZES = (1, 2, 4, 6, 10, 16, 24, 32)
STAGE_BATCH = 10  # the largest that a usual policy's stage needs; larger ones are for boxes
_MOST_BATCH_PIXELS = 32 * 384 * 384  # past that, a larger batch costs memory and gains no speed

TOLERANCE = {"fp32": 0.01, "fp16": 0.06, "int8": 0.35}
"""The RMS error that the probes' logits may have, as a share of their spread over the classes."""


def batch_sizes(sizes: Iterable[Size]) -> tuple[int, ...]:
    """For a model that runs at these input sizes. Its memory must hold the largest."""
    largest = max(STAGE_BATCH, _MOST_BATCH_PIXELS // max(map(math.prod, sizes)))
    return tuple(batch for batch in BATCH_SIZES if batch <= largest)


class DeviceModel(ABC):
    """Reads the device buffer at `input` and writes those of `outputs`, for any of `batches`."""

    def __init__(
        self,
        gpu: Gpu,
        batches: Sequence[int],
        other_sizes: tuple[Size, ...],
        bundle: StoredBundle,
        model: Model,
        precision: Precision,
    ) -> None:
        self._model, self._precision, self._probes = model, precision, bundle.probes(model)
        self.gpu, self.batches, self.other_sizes = gpu, tuple(batches), other_sizes
        self.full_size = model.preprocessing.size
        pixels = max(map(math.prod, (self.full_size, *other_sizes)))
        self.input = gpu.allocate(4 * batches[-1] * 3 * pixels)
        features = {FEATURES: model.features} if model.features else {}
        self.widths = {OUTPUT: bundle.manifest.outputs_of(model)} | features
        self.outputs = {name: Readback(gpu, batches[-1], n) for name, n in self.widths.items()}
        self._logits = self.outputs[OUTPUT]

    @abstractmethod
    def prepare(self, size: Size) -> None:
        """Get ready for every batch at this input size, unless that has been done."""

    @abstractmethod
    def enqueue(self, batch: int, size: Size) -> None:
        """Queue the model on the stream."""

    @abstractmethod
    def record(self, batch: int, size: Size, before: Callable[[], None]) -> Callable[[], None]:
        """The fastest way to queue `before`, the model and `download`, warmed up."""

    def download(self, batch: int) -> None:
        self._logits.download(batch)

    def logits(self, count: int) -> np.ndarray:
        """Wait for the download, and copy its first rows."""
        self.gpu.wait()
        return self._logits.host[:count].copy()

    def infer(self, inputs: np.ndarray, launch: Callable[[int], None] | None = None) -> np.ndarray:
        """Logits for normalised host images. `launch` stands for `enqueue` and `download`."""
        inputs, parts = np.ascontiguousarray(inputs, np.float32), []
        self.prepare(size := (inputs.shape[2], inputs.shape[3]))
        for batch in split(len(inputs), self.batches):
            some, inputs = inputs[:batch], inputs[batch:]
            call("cuMemcpyHtoDAsync", self.input, some.ctypes.data, some.nbytes, self.gpu.stream)
            if launch:
                launch(batch)
            else:
                self.enqueue(batch, size)
                self.download(batch)
            parts.append(self.logits(len(some)))
        return np.concatenate(parts)

    def check_probes(
        self, sizes: Iterable[Size], launch: Callable[[int], None] | None = None
    ) -> None:
        """Run every probe in every batch at each of `sizes`, as each has its own kernels."""
        precision = self._precision
        for size, batch in itertools.product(sizes, self.batches):
            other = None if size == self.full_size else size
            inputs = probe_inputs(self._probes["images"], self._model.preprocessing, other)
            rows = np.arange(math.ceil(len(inputs) / batch) * batch) % len(inputs)
            found = [self.infer(inputs[some], launch) for some in rows.reshape(-1, batch)]
            expected = self._probes[logits_name(precision, other)][rows]
            if fault := find_fault(np.concatenate(found), expected, precision):
                at = f" at {size_name(other)} px" if other else ""
                raise EdgettaError(
                    f"On {self.gpu.device.name}, the {precision} model is wrong on the bundle's "
                    f"probe images in a batch of {batch}{at}: {fault}.",
                    "Use another backend." if precision == "fp32" else "Use --precision fp32.",
                )


def find_fault(found: np.ndarray, expected: np.ndarray, precision: Precision) -> str | None:
    """What is wrong with logits (images, classes), if anything is."""
    if not np.isfinite(found).all():
        return "its logits are not finite"
    found, expected = (
        logits - logits.mean(axis=1, keepdims=True, dtype=np.float64)
        for logits in (found, expected)
    )
    spread = max(expected.std(), 0.1)  # below this, no probability would notice the error
    variety = (expected - expected.mean(axis=0)).std()
    if variety > 0.005 * spread and (found - found.mean(axis=0)).std() < variety / 10:
        return "it gives every image the same answer"
    error = (found - expected).std() / spread
    if error > TOLERANCE[precision]:
        return f"its logits are off by {error:.1%}, over the limit of {TOLERANCE[precision]:.0%}"
    return None
