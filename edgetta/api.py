"""The Python interface. The command line calls these same functions.

Each method imports what it needs when it is called, so that a robot that only predicts stays lean.
"""

import contextlib
import os
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from edgetta.bundle.read import open_bundle, read_steadily
from edgetta.errors import needs_extra
from edgetta.options.bench import BenchOptions
from edgetta.options.calibrate import CalibrateOptions
from edgetta.options.deploy import BuildOptions, PackageOptions, PolicyOptions
from edgetta.options.export import ExportOptions, FinetuneOptions
from edgetta.options.flags import method_takes, takes
from edgetta.options.split import SplitOptions
from edgetta.options.teach import TeachOptions
from edgetta.outputs import Output
from edgetta.runtime.classifier import Classifier, load
from edgetta.runtime.models import LoadedModels

if TYPE_CHECKING:
    from edgetta.bench.result import BenchResult
    from edgetta.bench.streams import StreamBench
    from edgetta.build import BuildResult
    from edgetta.bundle.info import BundleInfo
    from edgetta.calibrate.result import Calibration
    from edgetta.export.result import ExportResult
    from edgetta.package.pipeline import Package
    from edgetta.results import Result
    from edgetta.teach.result import Lesson


@takes(FinetuneOptions)
def finetune(options: FinetuneOptions) -> "ExportResult":
    """Fit a new last layer of `model` to `data`, and write all the weights to `output`.

    `model` and `data` are as for `Bundle.export`, and a module in memory is left unchanged. The
    keywords are the flags of `edgetta finetune`. Give the result to `Bundle.export` as its
    `checkpoint`.
    """
    with needs_extra("export"):
        from edgetta.export.finetune.pipeline import finetune as fit_head

        return fit_head(options)


@takes(SplitOptions)
def split(options: SplitOptions) -> "Result":
    """Write a table that divides `data` into train, val and test, with near copies kept together.

    No file is moved. Give the table as `data`, and each step takes its own part.
    """
    with needs_extra("export"):
        from edgetta.export.splitting import split as write_split

        return write_split(options)


class Bundle:
    """A folder that holds an exported model, its TensorRT plans and its policies.

    `Bundle(path)` opens one, and `Bundle.export` makes one. Keywords are the command line's flags.
    `data` is a path to labelled images, a pair `(images, labels)`, a triple that adds `groups`, or
    a sequence of `(image, label)` such as a torchvision data set with no transform. Results print
    as the command line's tables, and have `to_dict()`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = open_bundle(path).path
        self.exported: ExportResult | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names, in the order of the model's outputs."""
        return open_bundle(self).manifest.labels

    @property
    def input_size(self) -> tuple[int, int, int]:
        """The model's input as timm writes it: (3, height, width)."""
        return open_bundle(self).manifest.main.preprocessing.input_size

    @property
    def policies(self) -> tuple[str, ...]:
        """The names of the policies that `calibrate` has fitted."""
        return tuple(open_bundle(self).manifest.policies)

    @staticmethod
    @takes(ExportOptions)
    def export(options: ExportOptions) -> "Bundle":
        """Write `model` into the folder `output`, checked against the original.

        `model` is an `nn.Module`, which is left unchanged, or anything that `edgetta export` takes.
        `labels` may be a list. `print(bundle.exported)` shows each setting and where it came from.
        """
        if options.tensorrt:
            from edgetta.build import require_builder

            require_builder()
        with needs_extra("export"):
            from edgetta.export.pipeline import export_bundle

            result = export_bundle(options)
        bundle = Bundle(result.path)
        built = bundle.build().lines if options.tensorrt else ()
        bundle.exported = replace(result, notes=(*result.notes, *built))
        return bundle

    @method_takes(BuildOptions)
    def build(self, options: BuildOptions) -> "BuildResult":
        """Build a TensorRT plan for this machine's GPU.

        It covers the input sizes that the policies use, and `sizes`: "all", or a list.
        """
        from edgetta.build import BuildResult, build_plans

        return BuildResult(self.path, build_plans(self.path, **vars(options)))

    @method_takes(CalibrateOptions)
    def calibrate(self, options: CalibrateOptions) -> "Calibration":
        """Fit a policy on images that the model was not trained on, and save it in the bundle.

        `cost` maps classes to the cost of missing them, as in `{"defect": 20}`, and `max_miss` and
        `class_share` map them to shares. With `stream`, the set's groups are tracks in frame order.
        """
        from edgetta.calibrate.pipeline import calibrate

        with closing(self._open(options)) as models:
            return calibrate(models, options)

    @method_takes(TeachOptions)
    def teach(self, options: TeachOptions) -> "Lesson":
        """Correct the last layer from a few labelled images, and fit the policies again.

        `add` lists new classes. A running classifier takes the lesson up with `reload()`.
        """
        from edgetta.teach.pipeline import teach

        with closing(self._open(options)) as models:
            return teach(models, options)

    def undo(self) -> "BundleInfo":
        """Go back to the version before the last change. A second undo brings the change back."""
        from edgetta.bundle.info import BundleInfo
        from edgetta.bundle.versions import undo

        return BundleInfo(undo(open_bundle(self)), only_policies=True)

    @method_takes(BenchOptions)
    def bench(self, options: BenchOptions) -> "BenchResult | StreamBench":
        """Compare policies on accuracy, confidence, passes and milliseconds.

        `policy` is a name or a list of names. With no `data`, it only measures time. `other`
        is a second bundle to compare with this one. `unknown` holds images of things in no class.
        With `stream`, the set's groups are tracks in frame order.
        """
        from edgetta.bench.run import bench
        from edgetta.bench.streams import bench_stream

        if options.report:  # both checks come before the work
            inputs = options.data, options.unknown
            page = Output(options.report, "report", options.overwrite, inputs)
            with needs_extra("report"):
                from edgetta.bench.report import write_report
        with contextlib.ExitStack() as stack:
            bundles = [self] if options.other is None else [self, Bundle(options.other)]
            opened = [stack.enter_context(closing(each._open(options))) for each in bundles]
            if options.stream:
                return bench_stream(opened[0], options)
            result = bench(opened, options)
        if not options.report:
            return result
        write_report(result, page)
        return replace(result, notes=(*result.notes, f"Wrote the report {page.path}"))

    @method_takes(PackageOptions)
    def package(self, options: PackageOptions) -> "Package":
        """Write a policy as one ONNX file, which takes RGB frames of `frame_size` (height, width).

        With `static` it has no branches, so the policy must give every frame the same views.
        `deepstream` writes such a file for DeepStream's nvinfer, with its config and label files.
        """
        with needs_extra("export"):
            from edgetta.package.pipeline import write_package

        return write_package(open_bundle(self), options)

    def load(self, backend: str = "auto", **options: Any) -> Classifier:
        """A classifier for this bundle: the same as `edgetta.load`, with the same keywords."""
        return load(self, backend, **options)

    def info(self) -> "BundleInfo":
        """The labels, the preprocessing, the plans, and each policy in words."""
        from edgetta.bundle.info import BundleInfo

        return BundleInfo(open_bundle(self))

    @method_takes(PolicyOptions)
    def policy(self, options: PolicyOptions) -> "BundleInfo":
        """Make the policy named `default` the one that `load` takes, or `remove` one."""
        from edgetta.bundle.info import BundleInfo
        from edgetta.bundle.policies import change_policies

        changed = change_policies(open_bundle(self), options.remove, options.default)
        return BundleInfo(changed, only_policies=True)

    def _open(self, options: CalibrateOptions | TeachOptions | BenchOptions) -> LoadedModels:
        settings = options.backend, options.precision, options.threads
        return read_steadily(self, lambda bundle: LoadedModels(bundle, *settings))
