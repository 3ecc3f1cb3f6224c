"""Class folders of frames, sorted by the model, for a person to correct by dragging files."""

import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from edgetta.errors import EdgettaError
from edgetta.files import check_writable, write_atomically, writing_to

_MOST_EMPTY_FOLDERS = 100
_LONGEST_STEM = 40  # characters, which may take four bytes each
# What a file system would refuse has a full-width twin, which still matches the label.
_TWINS = {ord(sign): ord(sign) + 0xFEE0 for sign in '/\\:*?"<>|'}


class SortedFolder:
    """A frame's name holds its hash. So none is replaced, and none that was moved comes back."""

    def __init__(self, folder: Path, labels: Sequence[str], inputs: Sequence[Path]) -> None:
        if folder.exists() and not folder.is_dir():
            raise EdgettaError(f"{folder} is a file.", "Give --sort-into a folder.")
        real = Path(os.path.realpath(folder))  # `resolve` raises on a loop of links
        if any(real.is_relative_to(os.path.realpath(path)) for path in inputs):
            raise EdgettaError(
                f"{folder} lies among the images to classify.", "Give --sort-into another folder."
            )
        check_writable(folder)
        self.path, self.added, self._labels = folder, 0, labels
        self._present = {path.name for path in folder.rglob("*")}

    def add_file(self, path: Path, label: str) -> None:
        self._add(path.stem, path.suffix, path.read_bytes(), label)

    def add_frame(self, name: str, rgb: np.ndarray, label: str) -> None:
        Image.fromarray(rgb).save(file := io.BytesIO(), "PNG")
        self._add(name, ".png", file.getvalue(), label)

    def add_empty_classes(self) -> None:
        """So that there is a folder to drag each mistake to."""
        with writing_to(self.path):
            for label in self._labels if len(self._labels) <= _MOST_EMPTY_FOLDERS else ():
                self._folder_of(label).mkdir(parents=True, exist_ok=True)

    def _add(self, stem: str, suffix: str, content: bytes, label: str) -> None:
        mark = hashlib.sha256(content).hexdigest()[:12]
        name = f"{stem.lstrip('.')[:_LONGEST_STEM]}-{mark}{suffix}"
        if name not in self._present:
            write_atomically(self._folder_of(label) / name, content)
            self._present.add(name)
            self.added += 1

    def _folder_of(self, label: str) -> Path:
        name = label.translate(_TWINS)
        return self.path / (name.replace(".", "\uff0e") if name.startswith(".") else name)
