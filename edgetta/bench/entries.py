"""The columns of a bench run: each is one policy of one bundle."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from edgetta.bundle.manifest import DEFAULT_POLICY
from edgetta.data.sets import LabelledSet
from edgetta.errors import EdgettaError
from edgetta.imaging.views import CropMode
from edgetta.policy.answers import Decisions
from edgetta.policy.presets import SECOND_ALONE
from edgetta.policy.schema import SECOND
from edgetta.replay.bank import Bank
from edgetta.runtime.models import LoadedModels
from edgetta.text import some


class Entry:
    """Its decisions and costs are in the order of `labels`, whatever its own bundle's order is."""

    def __init__(
        self, name: str, models: LoadedModels, policy_name: str, labels: Sequence[str]
    ) -> None:
        self.name, self.models, self.policy_name = name, models, policy_name
        self.labels = labels
        self.policy, self.fitted = models.policy(policy_name)
        self.checks = models.checks(self.fitted)
        self.judges = self.checks is not None or self.policy.accept_above is not None
        own = {label: index for index, label in enumerate(models.bundle.manifest.labels)}
        if own.keys() != set(labels):
            raise EdgettaError(
                "The two bundles differ in their classes: "
                f"{some(sorted(own.keys() ^ set(labels)))}.",
                "Compare two that have the same.",
            )
        same = tuple(labels) == models.bundle.manifest.labels
        self._own_index = (
            np.arange(len(labels)) if same else np.array([own[label] for label in labels])
        )
        self.costs = (
            tuple(self.policy.costs[i] for i in self._own_index) if self.policy.costs else ()
        )

    def fit_for(self, images: LabelledSet | None, asked: CropMode | None) -> CropMode | None:
        """A set of boxes is fitted to the input as `predict_batch` would fit them."""
        are_boxes = images is not None and images.boxes is not None
        return self.models.fit_for(asked or self.policy.fit, are_boxes)

    def replay(self, images: LabelledSet, fit: CropMode | None) -> Decisions:
        with closing(Bank(self.models, images, self.fit_for(images, fit))) as bank:
            return self.relabelled(bank.replay(self.policy, checks=self.checks))

    def relabelled(self, decisions: Decisions) -> Decisions:
        index = np.argsort(self._own_index)[decisions.index]
        return replace(decisions, probs=decisions.probs[:, self._own_index], index=index)


def list_entries(bundles: Sequence[LoadedModels], policies: Sequence[str]) -> list[Entry]:
    """For one bundle, a pass of each model and then the policies. For two, each one's policies."""
    labels = bundles[0].bundle.manifest.labels
    if len(bundles) == 1:
        uses_second = any(SECOND in bundles[0].policy(name)[0].models for name in policies)
        names = dict.fromkeys(["single", *[SECOND_ALONE] * uses_second, *policies])
        return [Entry(name, bundles[0], name, labels) for name in names]
    if len({models.bundle.manifest.pixel_range for models in bundles}) > 1:
        raise EdgettaError(
            "The two bundles differ in their --pixel-range, so they cannot share their images.",
            "Bench each of them alone.",
        )
    titles = [models.bundle.path.resolve().name for models in bundles]
    if titles[0] == titles[1]:
        titles = ["first", "second"]
    return [
        Entry(f"{title}: {name}", models, name, labels)
        for name in dict.fromkeys(policies or [DEFAULT_POLICY])
        for title, models in zip(titles, bundles, strict=True)
    ]
