"""Running looks on some regions, and naming what the backend gives."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from edgetta.backends.protocol import Backend
from edgetta.errors import EdgettaError
from edgetta.imaging.boxes import Regions
from edgetta.imaging.quality import QUALITY, Inspect, without_padding
from edgetta.imaging.views import View, fitted_as
from edgetta.policy.looks import Look, Outputs, views_of
from edgetta.runtime.models import LoadedModels


def views_by_model(looks: Iterable[Look]) -> dict[str, tuple[View, ...]]:
    views: dict[str, tuple[View, ...]] = {}
    for model, view in looks:
        views[model] = *views.get(model, ()), view
    return views


class Runner:
    """A context in which the models hold the regions. After it, their memory may be unmapped.

    Only the pixels under `views` reach a GPU, and once for all the models.
    """

    def __init__(
        self,
        models: LoadedModels,
        regions: Regions,
        views: Mapping[str, tuple[View, ...]],
        checked: bool = True,
    ) -> None:
        self._models, self._regions, self._views, self._checked = models, regions, views, checked
        self._holding: dict[str, Backend] = {}

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        for backend in reversed(self._holding.values()):
            backend.release_frames()

    def upload(self, model: str) -> Backend:
        if model in self._holding:
            return self._holding[model]
        backend = self._models.backend(model)
        if self._holding:
            backend.share_frames(next(iter(self._holding.values())))
            self._holding[model] = backend
            return backend
        self._holding[model], others = backend, []
        for name, views in self._views.items():
            if name != model:
                others.append((views, self._models.models[name][1].preprocessing))
        backend.set_frames(self._regions, self._views[model], tuple(others))
        return backend

    def run(self, looks: Sequence[Look], rows: np.ndarray, want: Inspect) -> Outputs:
        """This is a `Fetch`, for looks on one network."""
        name, views = looks[0].model, views_of(tuple(looks))
        backend, model = self.upload(name), self._models.models[name][1]
        correction = self._models.correction(name)
        want = Inspect(want | Inspect.FEATURES) if correction else want
        found = backend.run(views, rows, want)
        classes = self._models.bundle.manifest.outputs_of(model)
        end = found.shape[2] - len(QUALITY) * want.has_quality
        if (width := end - model.features * want.has_features) != classes:
            raise EdgettaError(
                f"The model gives {width} logits, but {self._models.bundle.path} has "
                f"{classes} labels.",
                "Export it again with the right --labels.",
            )
        if np.count_nonzero(np.isfinite(found)) < found.size:
            if self._checked:
                raise EdgettaError(
                    f"The model gave logits that are not finite ({backend.name}, "
                    f"{backend.precision}).",
                    "Check the checkpoint's weights and the mean and std; in FP16, try FP32.",
                )
            found.fill(0)
        logits = found[..., model.output_order or slice(classes)]
        features = found[..., classes:end] if end > classes else None
        if correction and features is not None:
            logits = correction.apply(logits, features)
        if not want.has_quality:
            return Outputs(logits, features)
        quality = found[..., end:]
        settings = fitted_as(model.preprocessing, self._regions.fit, views[0].size)
        picture = quality[..., ::2]
        if settings.fill is not None:
            picture = without_padding(quality, views, settings, self._regions.sizes()[rows])
        return Outputs(logits, features, quality[..., :3], picture)
