"""What both GPU backends do around their network: upload, make views, launch and wait."""

import contextlib
import math
import re
import subprocess
import time
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from edgetta.backends.cuda.driver import Device, Gpu, Readback
from edgetta.backends.cuda.model import DeviceModel
from edgetta.backends.cuda.nvrtc import check_nvrtc_fits, nvrtc_version
from edgetta.backends.cuda.upload import SOURCE, Uploader, pinned_array
from edgetta.backends.cuda.view_check import ViewCheck
from edgetta.backends.cuda.views import Lane, ViewKernels
from edgetta.backends.protocol import split
from edgetta.bundle.manifest import FEATURES
from edgetta.errors import EdgettaError
from edgetta.imaging.boxes import Regions
from edgetta.imaging.change import SIDE, sample
from edgetta.imaging.filters import with_pass_order
from edgetta.imaging.frames import describe_array
from edgetta.imaging.quality import Inspect
from edgetta.imaging.views import CropMode, OtherViews, Preprocessing, Size, View, fitted_as

_NO_SOURCES = np.empty(0, SOURCE)
DEVICE_TREE_MODEL = Path("/proc/device-tree/model")
_TRIAL_SHAPE, _TRIALS = (720, 1280, 3), 5
_WHOLE, _SAMPLED_AT_ONCE = (View(),), 64
_SAMPLED = with_pass_order(
    Preprocessing((3, SIDE, SIDE), (0, 0, 0), (1 / 255,) * 3, 1.0, "squash", "nearest")
)


class GpuBackend:
    def __init__(
        self, device: Device, preprocessing: Preprocessing, load: Callable[[Gpu], DeviceModel]
    ) -> None:
        check_nvrtc_fits(device.cuda)
        self.gpu = gpu = Gpu(device)
        self._close = weakref.finalize(self, gpu.close)
        self._preprocessing = with_pass_order(preprocessing)
        self._fit: CropMode | None = None
        self._lanes: dict[Size | None, Lane] = {}
        self._checked: dict[Size | None, Lane] = {}  # those whose views were the CPU's
        try:
            with gpu.current():
                self.network = network = load(gpu)
                self._uploader, self.view_check = Uploader(gpu), ViewCheck(network)
                self.lane(None)
        except BaseException:
            self._close()
            raise
        self.sources = _NO_SOURCES
        self._unfinished = False
        self.batch_sizes, self.other_sizes = network.batches, network.other_sizes
        self.details = describe(device)
        if device.integrated:
            self._choose_how_to_read_pinned_frames()

    @property
    def stream(self) -> int | None:
        return int(self.gpu.stream) if self._close.alive else None

    def lane(self, size: Size | None) -> Lane:
        """Record the work for this input size, once. The GPU's context must be current."""
        if size in self._lanes:
            return self._lanes[size]
        network, settings = self.network, fitted_as(self._preprocessing, None, size)
        network.prepare(settings.size)
        batches = network.batches
        kernels = ViewKernels(self.gpu, settings, batches[-1], network.input)
        launches = {
            batch: network.record(batch, settings.size, partial(kernels.enqueue, batch))
            for batch in batches
        }
        # The kernels have no jobs yet, so they leave the probes in the model's input alone.
        network.check_probes([settings.size], lambda batch: launches[batch]())
        by_count = [launches[split(max(1, count), batches)[0]] for count in range(batches[-1] + 1)]
        self._lanes[size] = lane = Lane(settings, kernels, by_count)
        return lane

    def _check_lane(self, size: Size | None) -> Lane:
        """This comes before a size's first run. `load` runs each size of its policy."""
        lane = self.lane(size)
        self.view_check.require_match(lane, self._uploader.reads_pinned_in_place)
        self._checked[size] = lane
        return lane

    def set_frames(
        self, regions: Regions, views: tuple[View, ...], others: OtherViews = ()
    ) -> None:
        self.sources, self._unfinished, self._fit = _NO_SOURCES, True, regions.fit
        others = others and tuple((each, fitted_as(own, regions.fit)) for each, own in others)
        with self._current():
            self.sources = self._uploader.upload(
                regions, views, fitted_as(self._preprocessing, regions.fit), others
            )

    def share_frames(self, holder: "GpuBackend") -> None:
        """Both use the device's primary context, and the holder's run has waited for its upload."""
        self.sources, self._fit = holder.sources, holder._fit

    def run(
        self, views: tuple[View, ...], rows: np.ndarray, inspect: Inspect = Inspect.NOTHING
    ) -> np.ndarray:
        parts, size, self._unfinished = [], views[0].size, True
        with self._current():
            _, kernels, launch = self._checked.get(size) or self._check_lane(size)
            sources = self.sources if len(self.sources) == 1 else self.sources.take(rows)
            for count in kernels.batches(
                views, fitted_as(self._preprocessing, self._fit, size), sources
            ):
                launch[count]()
                parts.append(self._outputs(kernels, count, inspect))
        self._unfinished = False
        logits = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return logits.reshape(len(rows), len(views), -1)

    def _outputs(self, kernels: ViewKernels, count: int, inspect: Inspect) -> np.ndarray:
        if not inspect:
            return self.network.logits(count)
        features = []
        if inspect.has_features:
            self.network.outputs[FEATURES].download(count)
            features = [self.network.outputs[FEATURES].host[:count]]
        if not inspect.has_quality:
            return np.hstack([self.network.logits(count), *features])
        kernels.enqueue_quality(count)
        logits = self.network.logits(count)  # which waits for all three
        return np.hstack([logits, *features, kernels.quality(count)])

    def sample(self, regions: Regions) -> np.ndarray:
        """Host frames are sampled where they are, so that a reused answer uploads nothing."""
        if not any(frame.on_device for frame in regions.frames):
            return sample(regions)
        parts, self._unfinished = [], True
        try:
            with self._current():
                kernels, samples = self._sampler
                sources = self._uploader.upload(regions, _WHOLE, _SAMPLED)
                for count in kernels.batches(_WHOLE, _SAMPLED, sources):
                    kernels.enqueue(count)
                    samples.download(count)
                    self.gpu.wait()
                    parts.append(samples.host[:count].copy())
            self._unfinished = False
        finally:
            self.release_frames()
        return np.concatenate(parts).reshape(-1, *_SAMPLED.input_size)

    @cached_property
    def _sampler(self) -> tuple[ViewKernels, Readback]:
        samples = Readback(self.gpu, _SAMPLED_AT_ONCE, 3 * SIDE**2)
        return ViewKernels(self.gpu, _SAMPLED, _SAMPLED_AT_ONCE, samples.address), samples

    def _choose_how_to_read_pinned_frames(self) -> None:
        """A Jetson does not cache pinned memory, so reading it in place can lose to one copy."""
        regions = Regions([describe_array(self.frame_buffer(_TRIAL_SHAPE))])
        best, (_, kernels, launch) = {True: math.inf, False: math.inf}, self._lanes[None]
        for in_place in [True, False] * _TRIALS:
            self._uploader.reads_pinned_in_place, start = in_place, time.perf_counter()
            self.set_frames(regions, _WHOLE)
            with self.gpu.current():  # not `run`, since `doctor` must open a GPU that it refuses
                for count in kernels.batches(_WHOLE, self._preprocessing, self.sources):
                    launch[count]()
                    self.gpu.wait()
            best[in_place] = min(best[in_place], time.perf_counter() - start)
        self.release_frames()
        self._uploader.reads_pinned_in_place = in_place = best[True] < best[False]
        self.details["pinned frames"] = "read in place" if in_place else "copied once"

    def release_frames(self) -> None:
        if self._unfinished and self._close.alive:  # a call was cut short with a copy in flight
            with contextlib.suppress(EdgettaError), self.gpu.current():
                self.gpu.wait()
        self.sources, self._unfinished = _NO_SOURCES, False
        self._uploader.release()

    def frame_buffer(self, shape: tuple[int, ...]) -> np.ndarray:
        return pinned_array(self.gpu.device, shape)

    def close(self) -> None:
        self._close()

    def _current(self) -> contextlib.AbstractContextManager[None]:
        if not self._close.alive:  # also true at exit, while daemon threads still run
            raise EdgettaError("The classifier is closed.", "Load it again.")
        return self.gpu.current()


def describe(device: Device) -> dict[str, str]:
    details = {"hardware": f"{device.name}, {device.sm_count} SMs", "cuda": device.cuda}
    return details | ({"module": _module(), "nvpmodel": _power_mode()} if device.integrated else {})


def _module() -> str:
    """Every Orin module's GPU is named Orin; this tells them apart."""
    with contextlib.suppress(OSError):
        return DEVICE_TREE_MODEL.read_text().strip("\0\n ")
    return "unknown"


def describe_in_words(device: Device) -> str:
    check_nvrtc_fits(device.cuda)
    details = describe(device) | {"NVRTC": nvrtc_version()}
    return ", ".join([details.pop("hardware"), *map(" ".join, details.items())])


def _power_mode() -> str:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=2)
        if found := re.search(r"Power Mode:\s*(\S+)", answer.stdout):
            return found[1]
    return "unknown"
