"""The schema of `edgetta.json`. docs/bundle.md describes it field by field."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from edgetta.imaging.depth import FULL_RANGE, PixelRange
from edgetta.imaging.views import Preprocessing, Size
from edgetta.policy.schema import MAIN, Policy

MANIFEST = "edgetta.json"
FORMAT_VERSION = 3
MAX_CLASSES = 50_000
DEFAULT_POLICY = "default"

INPUT = "images"
"""Every graph's input: float32 (batch, 3, height, width), normalised RGB."""
OUTPUT = "logits"
"""Every graph's output: float32 (batch, classes)."""
FEATURES = "features"
"""A graph's second output, where it has one: float32 (batch, features) under its last layer."""

Precision = Literal["fp32", "fp16", "int8"]


class File(Struct, frozen=True, forbid_unknown_fields=True):
    """A file directly inside the bundle's folder."""

    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]*\Z")]
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Plan(Struct, frozen=True, forbid_unknown_fields=True):
    """A serialised TensorRT engine, and what it can run on."""

    file: File
    precision: Precision
    onnx_sha256: str
    tensorrt: str  # the package and its version, such as "tensorrt 10.3.0"
    gpu: str  # empty when built where there was no GPU
    sm_count: int
    checked: bool  # against the probes when built; otherwise `load` checks it
    other_sizes: tuple[Size, ...] = ()  # that it runs at, beside the model's full size


class Model(Struct, frozen=True, forbid_unknown_fields=True):
    """One network, in each form that the bundle holds.

    `probes` is an .npz of `images` (n, height, width, 3 uint8, already at the input size) and their
    FP32 `logits`; it also has `logits_int8` when there is an INT8 graph. `bundle.probes` says how
    they serve for the other sizes.
    """

    source: str
    preprocessing: Preprocessing
    graphs: dict[Precision, File]
    probes: File
    precision: Precision = "fp32"  # the one that export was asked for
    plans: tuple[Plan, ...] = ()  # oldest first
    features: int = 0  # the width of every graph's second output; 0 if there is none
    int8_fp16: File | None = None  # the INT8 graph with its other layers in FP16, at opset 19
    sizes: tuple[Size, ...] = ()  # if its graphs run at several: the full size, then the others
    why_one_size: str = ""  # what `export` found, if they do not
    multiply_adds: int = 0  # of one full-size pass; 0 if they were not counted
    maps: File | None = None  # what gives the FP32 graph its feature maps as outputs, to explain
    correction: File | None = None  # an .npz of the `Correction` that `teach` fitted
    outputs: int = 0  # the graph's logits, if `teach` has added classes beyond them
    # These two are for a second model. The main one's are the bundle's own.
    output_order: tuple[int, ...] = ()  # its output for each label; none if they are in order
    training_images: File | None = None

    def __post_init__(self) -> None:
        if not {"fp32", self.precision} <= self.graphs.keys():
            raise ValueError(f"a model needs its fp32 and {self.precision} graphs")

    @property
    def other_sizes(self) -> tuple[Size, ...]:
        return self.sizes[1:]

    @property
    def files(self) -> list[File]:
        others = filter(None, [self.int8_fp16, self.training_images, self.maps, self.correction])
        return [*self.graphs.values(), *others, self.probes, *(plan.file for plan in self.plans)]


class Fitted(Struct, frozen=True, forbid_unknown_fields=True):
    """A calibrated policy, and what it was fitted on."""

    policy: Policy
    model_sha256: str  # of the main FP32 graph
    precision: Precision
    images: File  # the calibration images' digests, end to end
    mean_passes: float
    stress_mean: float  # of the first stage
    stress_std: float
    checks: File | None = None  # an .npz of `Checks`, for unknown objects and bad frames
    stage_shares: tuple[float, ...] = ()  # of the calibration images that ran each stage
    drift: File | None = None  # an .npz of `DriftReference`
    examples: File | None = None  # an .npz of `Examples`: what the models made of some images
    # What `teach` needs in order to fit it again.
    reject_share: float | None = None
    wanted_accuracy: float | None = None  # the policy claims it only while it is certified
    wanted_max_miss: dict[int, float] = {}  # likewise
    class_shares: dict[int, float] = {}  # as they were given

    def __post_init__(self) -> None:
        if len(self.stage_shares) not in (0, len(self.policy.stages)):
            raise ValueError("stage_shares needs an entry for each stage")

    @property
    def files(self) -> list[File]:
        return list(filter(None, [self.images, self.checks, self.drift, self.examples]))


class Manifest(Struct, frozen=True, forbid_unknown_fields=True):
    format_version: int
    labels: Annotated[tuple[str, ...], Meta(min_length=2, max_length=MAX_CLASSES)]
    models: dict[str, Model]
    aliases: tuple[str, ...] = ()  # a second name for each class, such as its WordNet id
    policies: dict[str, Fitted] = {}
    training_images: File | None = None  # the fine-tuning images' digests, end to end
    pixel_range: PixelRange | None = None  # of 16-bit frames
    # Policies that were fitted to an earlier model, each with the flags that would fit it again.
    outdated_policies: dict[str, tuple[str, ...]] = {}
    lessons: File | None = None  # an .npz of the `Examples` that `teach` was given
    taught_images: File | None = None  # the digests of all those images, kept or not
    # Added classes that no lesson has shown to leave the others their answers.
    unconfirmed: tuple[int, ...] = ()
    version: int = 1  # each change takes a new number, and an undo brings the old one back
    previous: File | None = None  # the manifest before the last change, kept under a hidden name

    def __post_init__(self) -> None:
        if MAIN not in self.models:
            raise ValueError(f"there is no {MAIN} model")
        low, high = self.pixel_range or FULL_RANGE
        if not FULL_RANGE[0] <= low < high <= FULL_RANGE[1]:
            raise ValueError("pixel_range must rise, from 0 to 65535 at most")
        if self.aliases and len(self.aliases) != len(self.labels):
            raise ValueError("aliases and labels differ in number")
        for model in self.models.values():
            outputs = self.outputs_of(model)
            if model.output_order and sorted(model.output_order) != list(range(outputs)):
                raise ValueError("output_order needs each output once")
            if model.correction and not model.features:
                raise ValueError("a correction needs the model's features")
            if outputs != len(self.labels) and not model.correction:
                raise ValueError("labels beyond a model's outputs need a correction")
        for name, fitted in self.policies.items():
            by_class = fitted.policy.costs, fitted.policy.gate_costs, fitted.policy.priors
            if any(len(values) not in (0, len(self.labels)) for values in by_class):
                raise ValueError(f"policy {name!r} needs a cost for each label")
            if not all(0 <= label < len(self.labels) for label in fitted.policy.max_miss):
                raise ValueError(f"policy {name!r} limits the misses of a class that is not there")
            if any(stage.model not in self.models for stage in fitted.policy.stages):
                raise ValueError(f"policy {name!r} uses a model that is not in the bundle")
            first = self.models[fitted.policy.stages[0].model]
            if fitted.checks and not first.features:
                raise ValueError(f"policy {name!r} has checks, but the model has no features")
            for stage in fitted.policy.stages:
                if stage.size not in (None, *self.models[stage.model].other_sizes):
                    raise ValueError(f"policy {name!r} uses a size that its model does not have")

    def outputs_of(self, model: Model) -> int:
        """The logits that its graph gives."""
        return model.outputs or len(self.labels)

    @property
    def first_added(self) -> int:
        """The classes from this index on are those that `teach` added."""
        return self.outputs_of(self.main)

    @property
    def unconfirmed_labels(self) -> list[str]:
        return [self.labels[at] for at in self.unconfirmed]

    @property
    def main(self) -> Model:
        return self.models[MAIN]

    @property
    def files(self) -> list[File]:
        return [
            *(file for model in self.models.values() for file in model.files),
            *(file for fitted in self.policies.values() for file in fitted.files),
            *filter(None, [self.training_images, self.lessons, self.taught_images]),
        ]
