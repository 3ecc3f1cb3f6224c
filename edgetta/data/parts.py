"""The demo's images: drawn nuts, washers and gears, as a poor camera sees them on a belt."""

import csv
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from edgetta.outputs import write_constant

SIDE = 64
# Corners, and how far in the points between them lie; at 1 there are none.
_PARTS = {
    "square nut": (4, 1.0),
    "penta nut": (5, 1.0),
    "hex nut": (6, 1.0),
    "washer": (48, 1.0),
    "gear 6": (6, 0.65),
    "gear 7": (7, 0.65),
    "gear 8": (8, 0.65),
    "gear 10": (10, 0.65),
}
_SPLITS = {"train": 1200, "val": 400, "test": 800}
_NEW_CAMERA = {"new-camera/few": 40, "new-camera/frames": 400}
_NEW_NOISE = 20  # as in poorer light
_TRACKS, _FRAMES = 40, 20
_POSES = np.array([(0, 0.24, 0.4, 0.4), (np.pi, 0.38, 0.6, 0.6)])  # angle, radius, x and y
_NOISE = 6  # grey levels
_DRAWN = 4 * SIDE  # and then reduced, for smooth edges


def write_parts(folder: Path, seed: int = 0, overwrite: bool = False) -> None:
    """Class folders for each of `_SPLITS`, and the moving parts that tracks.csv lists."""
    random, names = np.random.default_rng(seed), list(_PARTS)

    def colours() -> np.ndarray:
        return random.uniform([[30], [130]], [[100], [230]], (2, 3))

    def save(name: str, label: str, pose: np.ndarray, belt: np.ndarray, metal: np.ndarray) -> str:
        pixels = belt + (metal - belt) * _outline(label, *pose)[..., None]
        pixels += random.normal(0, _NEW_NOISE if name.startswith("new-") else _NOISE, pixels.shape)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        write_constant(folder / name, file.getvalue(), overwrite)
        return name

    def save_classes(counts: dict[str, int]) -> None:
        for split, count in counts.items():
            for number in range(count):
                label = names[number % len(names)]
                save(f"{split}/{label}/{number}.png", label, random.uniform(*_POSES), *colours())

    save_classes(_SPLITS)
    rows = [("path", "label", "group")]
    for track in range(_TRACKS):
        label, paint, start = names[track % len(names)], colours(), random.uniform(*_POSES)
        for frame, pose in enumerate(
            np.linspace(start, (start + random.uniform(*_POSES)) / 2, _FRAMES)
        ):
            rows.append(
                (save(f"tracks/{track}/{frame}.png", label, pose, *paint), label, str(track))
            )
    csv.writer(table := io.StringIO()).writerows(rows)
    write_constant(folder / "tracks.csv", table.getvalue().encode(), overwrite)
    save_classes(_NEW_CAMERA)


def _outline(label: str, angle: float, radius: float, x: float, y: float) -> np.ndarray:
    """1 on the part, and 0 beside it and in its hole."""
    corners, inward = _PARTS[label]
    lengths = np.tile([1.0, inward] if inward < 1 else [1.0], corners) * radius
    turns = angle + np.linspace(0, 2 * np.pi, len(lengths), endpoint=False)
    points = np.column_stack([x + lengths * np.cos(turns), y + lengths * np.sin(turns)])
    pen = ImageDraw.Draw(mask := Image.new("L", (_DRAWN, _DRAWN)))
    pen.polygon((_DRAWN * points).ravel().tolist(), 255)
    pen.ellipse([_DRAWN * (at + side * radius / 3) for side in (-1, 1) for at in (x, y)], 0)
    return np.asarray(mask.reduce(_DRAWN // SIDE)) / 255
