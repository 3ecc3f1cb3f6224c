"""Class activation maps (Zhou et al. 2016): the last layer's weights, applied before pooling.

A bundle's `maps` file is a piece of ONNX. Protocol buffers that are laid end to end read as one, so
after the FP32 graph's bytes it adds these outputs: `WEIGHT`, and then the feature maps (batch,
channels, rows, columns) that are pooled into the features, in order. Each one's name ends in `MEAN`
or `MAXIMUM`. The graph that `predict` runs has none of them.
"""

from typing import Any

import numpy as np
from PIL import Image

from edgetta.backends.cpu import cpu_session
from edgetta.bundle.manifest import INPUT
from edgetta.errors import EdgettaError
from edgetta.policy.correction import widened
from edgetta.runtime.models import LoadedModels
from edgetta.text import get_logger

log = get_logger(__name__)

PREFIX = "edgetta.maps."
WEIGHT = f"{PREFIX}weight"
"""The last layer's: (classes, features)."""
MEAN, MAXIMUM = "mean", "maximum"

_SHARPNESS = 4  # a cell with half of a maximum gets a sixteenth of its credit


def activation_map(
    models: LoadedModels, name: str, inputs: np.ndarray, contrast: np.ndarray
) -> np.ndarray | None:
    """What each pixel of one input adds to `contrast @ logits`, beyond what a typical one does.

    None if the bundle has no maps, or this machine cannot run them.
    """
    if name not in models.map_sessions:
        models.map_sessions[name] = _open_session(models, name)
    if (session := models.map_sessions[name]) is None:
        return None
    weight, maps = run_maps(session, inputs)
    if order := models.models[name][1].output_order:
        weight = weight[list(order)]
    if correction := models.correction(name):
        weight = widened(weight.T, len(contrast)).T + correction.weight
    ends = np.cumsum([values.shape[1] for _, values in maps])
    stages: dict[tuple[int, ...], np.ndarray] = {}
    for (pooling, values), weights in zip(maps, np.split(contrast @ weight, ends), strict=False):
        cells = np.tensordot(weights, _shares(values[0], pooling), 1)
        stages[cells.shape] = stages.get(cells.shape, 0) + cells - cells.mean()
    size, smoothly = (inputs.shape[3], inputs.shape[2]), Image.Resampling.BILINEAR
    scaled = [Image.fromarray(x.astype(np.float32)).resize(size, smoothly) for x in stages.values()]
    # Each stage alone has false peaks. Their geometric mean keeps the places on which they agree.
    return np.prod([np.asarray(each).clip(0) for each in scaled], axis=0) ** (1 / len(scaled))


def run_maps(session: Any, inputs: np.ndarray) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
    """The last layer's weight, and each feature map after the name of its pooling."""
    names = [output.name for output in session.get_outputs() if output.name.startswith(PREFIX)]
    weight, *maps = session.run(names, {INPUT: inputs})
    return weight, [(n.rpartition(".")[2], m) for n, m in zip(names[1:], maps, strict=True)]


def _open_session(models: LoadedModels, name: str) -> Any:
    bundle, model = models.models[name]
    if model.maps is None:
        return None
    try:
        graph = bundle.read(model.graphs["fp32"]) + bundle.read(model.maps)
        return cpu_session(graph, models.threads)
    except EdgettaError as error:  # no ONNX Runtime, or the bundle was replaced after loading
        log.info("Heat maps are made by occlusion, which is slower. %s", error.cause)
        return None


def _shares(values: np.ndarray, pooling: str) -> np.ndarray:
    """Each cell's part in the pooled features, as maps of (channels, rows, columns).

    A maximum counts for what it has over the mean, which goes to the cells that come near it.
    """
    if pooling == MEAN:
        return values
    excess = (values - values.mean(axis=(1, 2), keepdims=True)).clip(1e-12)
    peaks = excess.max(axis=(1, 2), keepdims=True)
    nearness = (excess / peaks) ** _SHARPNESS
    return peaks * nearness / nearness.mean(axis=(1, 2), keepdims=True)
