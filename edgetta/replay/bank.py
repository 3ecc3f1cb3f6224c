"""The logit bank: any look at any labelled image, computed once by the deployed engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from edgetta.data.sets import LabelledSet
from edgetta.imaging.boxes import Regions
from edgetta.imaging.frames import describe_array
from edgetta.imaging.prefetch import pooled, prefetch
from edgetta.imaging.quality import Inspect
from edgetta.imaging.views import CropMode, fitted_as
from edgetta.policy.answers import Decisions
from edgetta.policy.checks import Checks
from edgetta.policy.decide import decide
from edgetta.policy.looks import Look, Outputs
from edgetta.policy.schema import Policy
from edgetta.progress import progress
from edgetta.replay.store import Store
from edgetta.runtime.driver import Admit, drive
from edgetta.runtime.models import LoadedModels
from edgetta.runtime.runner import Runner, views_by_model

_POOLED_IMAGES = 16  # whose views share batches
_CHUNK_LOGITS = 500_000  # images times classes replayed at once


class Replayer(ABC):
    """Labelled images whose looks can be fetched, so that a policy can be replayed on them."""

    def __init__(self, data: LabelledSet, classes: int) -> None:
        self.data, self.classes, self.rows = data, classes, np.arange(len(data))

    @abstractmethod
    def outputs(
        self, looks: Sequence[Look], rows: np.ndarray, want: Inspect = Inspect.NOTHING
    ) -> Outputs:
        """This is a `Fetch`."""

    def logits(self, looks: Sequence[Look], rows: np.ndarray) -> np.ndarray:
        return self.outputs(looks, rows).logits

    def replay(
        self,
        policy: Policy,
        rows: np.ndarray | None = None,
        checks: Checks | None = None,
        admit: Admit | None = None,
    ) -> Decisions:
        rows = self.rows if rows is None else rows
        parts = chunks(rows, self.classes + (checks.means.shape[1] if checks else 0))
        return Decisions.join(
            [drive(decide(policy, part, checks), self.outputs, admit) for part in parts]
        )


class Bank(Replayer):
    """Lazy: a policy replayed over it costs only the passes that the policy would run."""

    def __init__(
        self, engine: LoadedModels, data: LabelledSet, fit: CropMode | None = None
    ) -> None:
        super().__init__(data, len(engine.bundle.manifest.labels))
        self.engine, self.fit = engine, fit
        self._stores: dict[tuple[str, Inspect], Store] = {}

    @cached_property
    def typical_size(self) -> tuple[int, int]:
        """The width and height of an image of the median squareness, out of a few."""
        shapes = sorted(self.data.some_shapes(), key=lambda shape: max(shape) / min(shape))
        return shapes[len(shapes) // 2]

    def outputs(
        self, looks: Sequence[Look], rows: np.ndarray, want: Inspect = Inspect.NOTHING
    ) -> Outputs:
        digests, columns = [self.data.digests[row] for row in rows], []
        for at, look in enumerate(looks):
            store = self._store(look.model, want)
            found = dict(store.get(look.view, digests))
            if len(found) < len(set(digests)):
                self.fill(looks[at:], rows, want)
                found = dict(store.get(look.view, digests))
            content = b"".join(found[digest] for digest in digests)
            columns.append(np.frombuffer(content, np.float32).reshape(len(rows), -1))
        logits, features, *others = np.split(np.stack(columns, 1), [self.classes, -5, -2], axis=2)
        wanted = features if want.has_features else None
        return Outputs(np.ascontiguousarray(logits), wanted, *others if want else ())

    def fill(
        self, looks: Sequence[Look], rows: np.ndarray, want: Inspect = Inspect.NOTHING
    ) -> None:
        """Compute what the cache lacks, decoding each image once while the engine runs."""
        unique = {self.data.digests[row]: int(row) for row in rows}
        missing: dict[int, list[Look]] = {}
        for look in dict.fromkeys(looks):
            stored = self._store(look.model, want).get(look.view, list(unique))
            present = {digest for digest, _ in stored}
            for digest, row in unique.items():
                if digest not in present:
                    missing.setdefault(row, []).append(look)
        if not missing:
            return
        images = zip(missing, prefetch(self.data.image, list(missing), np.size), strict=True)
        with progress("Running views", sum(map(len, missing.values()))) as advance:
            for pool in pooled(images, _POOLED_IMAGES, lambda pair: pair[1].size):
                batches: dict[tuple[Look, ...], list[int]] = {}
                for at, (row, _) in enumerate(pool):
                    for network in dict.fromkeys(look.network for look in missing[row]):
                        alike = tuple(look for look in missing[row] if look.network == network)
                        batches.setdefault(alike, []).append(at)
                regions = Regions([describe_array(image) for _, image in pool], None, self.fit)
                with Runner(self.engine, regions, views_by_model(looks)) as runner:
                    for some, places in batches.items():
                        outputs = runner.run(some, np.array(places), _stored(want))
                        self._keep(some, [pool[at][0] for at in places], outputs, want)
                        advance(len(some) * len(places))

    def _keep(
        self, looks: Sequence[Look], rows: list[int], outputs: Outputs, want: Inspect
    ) -> None:
        """What was run for its features also serves those who do not want them."""
        for kind in {_stored(want), Inspect.QUALITY}:
            features = [outputs.features] if kind.has_features else []
            parts = outputs.logits, *features, outputs.quality, outputs.picture
            joined = np.concatenate(parts, 2, dtype=np.float32)
            self._store(looks[0].model, kind).put(
                (look.view, self.data.digests[row], values)
                for row, each in zip(rows, joined, strict=True)
                for look, values in zip(looks, each, strict=True)
            )

    def close(self) -> None:
        for store in self._stores.values():
            store.close()

    def _store(self, model: str, inspect: Inspect) -> Store:
        inspect = _stored(inspect)
        if (model, inspect) not in self._stores:
            described = self.engine.models[model][1]
            preprocessing = fitted_as(described.preprocessing, self.fit)
            on_host = described.output_order, described.correction
            fingerprint = f"{self.engine.backend(model).fingerprint} {inspect.name} {on_host}"
            self._stores[model, inspect] = Store(fingerprint, preprocessing)
        return self._stores[model, inspect]


def _stored(inspect: Inspect) -> Inspect:
    """Quality is kept with every view, since any may become a policy's first."""
    return Inspect(inspect | Inspect.QUALITY)


def chunks(rows: np.ndarray, classes: int) -> list[np.ndarray]:
    """`rows` in pieces whose logits are small beside a robot's memory."""
    return np.array_split(rows, max(1, -(-len(rows) * classes // _CHUNK_LOGITS)))
