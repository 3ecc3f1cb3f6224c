"""The demo's images: handwritten digits on tags that pass a poor camera.

The digits are scikit-learn's copy of the UCI set (Alpaydin and Kaynak 1998). No digit is in two
splits, and the tracks follow digits of the test split.
"""

import csv
import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from edgetta.errors import require

SIDE = 64
_SPLITS = {"train": (800, 2), "val": (400, 1), "test": (597, 1)}  # digits, and pictures of each
_TRACKS, _FRAMES = 40, 20
_POSES = np.array([(-15, 0.6, -7, -7), (15, 0.85, 7, 7)])  # degrees, share of the side, x and y
_NOISE = 10  # grey levels


def write_digits(folder: Path, seed: int = 0) -> None:
    """Class folders under train, val and test, and the frames that tracks.csv lists."""
    digits, random = (
        require("sklearn.datasets", "export").load_digits(),
        np.random.default_rng(seed),
    )
    order = iter(random.permutation(len(digits.target)).tolist())

    def save(name: str, index: int, pose: np.ndarray, paper: np.ndarray) -> str:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        ink = _posed(digits.images[index] / 16, *pose)[..., None]
        pixels = paper * (1 - 0.8 * ink) + random.normal(0, _NOISE, (SIDE, SIDE, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name)
        return name

    def colour() -> np.ndarray:
        return random.uniform(150, 240, 3)

    for split, (count, copies) in _SPLITS.items():
        chosen = [next(order) for _ in range(count)]
        for copy, index in itertools.product(range(copies), chosen):
            save(
                f"{split}/{digits.target[index]}/{index}-{copy}.png",
                index,
                random.uniform(*_POSES),
                colour(),
            )
    rows = [("path", "label", "group")]
    for index in chosen[:_TRACKS]:
        paper, poses = colour(), np.linspace(*random.uniform(*_POSES, (2, 4)), _FRAMES)
        for frame, pose in enumerate(poses):
            rows.append(
                (
                    save(f"tracks/{index}/{frame}.png", index, pose, paper),
                    digits.target[index],
                    str(index),
                )
            )
    with (folder / "tracks.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)


def _posed(digit: np.ndarray, degrees: float, share: float, x: float, y: float) -> np.ndarray:
    side, tag = round(share * SIDE), Image.new("F", (SIDE, SIDE))
    enlarged = Image.fromarray(digit.astype(np.float32)).resize(
        (side, side), Image.Resampling.BICUBIC
    )
    tag.paste(enlarged, ((SIDE - side) // 2,) * 2)
    return np.clip(tag.rotate(degrees, Image.Resampling.BILINEAR, translate=(x, y)), 0, 1)
