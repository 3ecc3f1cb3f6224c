"""Packaged graphs against the runtime, on real images."""

import tempfile
import time
from pathlib import Path

import numpy as np
import typer
from PIL import Image

import edgetta
from benchmarks.publish import publish, table
from benchmarks.setups import SETUPS, Setup, calibrated, images
from edgetta.backends.cpu import cpu_session

CAMERA = 480, 640


def camera_frame(image: np.ndarray) -> np.ndarray:
    square = np.asarray(Image.fromarray(image).resize((CAMERA[0],) * 2, Image.Resampling.BICUBIC))
    return np.pad(square, [(0, 0), ((CAMERA[1] - CAMERA[0]) // 2,) * 2, (0, 0)], "edge")


def compare(setup: Setup, count: int, enlarged: bool, folder: Path) -> list[str]:
    bundle, data = edgetta.Bundle(calibrated(setup, 1.5)), images(setup, "test")
    prepare = camera_frame if enlarged else np.asarray
    size = prepare(data.image(0)).shape[:2]
    content = bundle.package(folder / "package.onnx", frame_size=size).path.read_bytes()
    session, rows = cpu_session(content), []
    with bundle.load("cpu") as classifier:
        for frame in map(prepare, map(data.image, range(count))):
            marks = [time.perf_counter()]
            wanted = classifier.predict(frame)
            marks.append(time.perf_counter())
            probs, index, _, passes = session.run(None, {"frame": frame[None]})
            marks.append(time.perf_counter())
            error = np.abs(probs - wanted.probs).max()
            rows.append(
                [
                    index[0] == wanted.index,
                    np.isclose(passes[0], wanted.passes),
                    error,
                    *np.diff(marks),
                ]
            )
    labels, passes, errors, ours, packaged = np.array(rows).T
    return [
        f"{setup.title}, {size[0]}x{size[1]}",
        f"{labels.mean():.1%}",
        f"{passes.mean():.1%}",
        f"{errors[passes > 0].max():.4f}",
        f"{1000 * packaged.mean():.1f} / {1000 * ours.mean():.1f} = "
        f"{packaged.mean() / ours.mean():.2f}",
        f"{len(content) / (bundle.path / 'model.onnx').stat().st_size:.2f}",
    ]


def main(count: int = 1000) -> None:
    with tempfile.TemporaryDirectory() as name:
        rows = [
            compare(SETUPS[setup], count, enlarged, Path(name))
            for setup in ("resnet56-cifar100", "resnet18-aid")
            for enlarged in (False, True)
        ]
    header = [
        f"{count:,} images",
        "Same label",
        "Same passes",
        "Largest gap in a probability",
        "Mean ms, over the runtime's",
        "Size, over the model's",
    ]
    publish("package.md", "package", table(header, rows))


if __name__ == "__main__":
    typer.run(main)
