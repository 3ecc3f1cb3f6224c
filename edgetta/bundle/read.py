"""Opening a bundle, and reading its files with their hashes checked."""

import contextlib
import hashlib
import io
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from edgetta.bundle.bare import export_advice, is_bare_file
from edgetta.bundle.manifest import FORMAT_VERSION, MANIFEST, File, Manifest, Model
from edgetta.errors import EdgettaError
from edgetta.files import HIDDEN, TEMPORARY, as_path, sha256_of

KEPT = f"{HIDDEN}.previous-"
MAX_MANIFEST_BYTES = 32 << 20
_READ_ATTEMPTS = 100

Value = TypeVar("Value")


class _Header(msgspec.Struct):
    format_version: int


@dataclass(frozen=True)
class StoredBundle:
    path: Path
    manifest: Manifest

    @property
    def argument(self) -> str:
        """The path, quoted for a command that a message suggests."""
        return shlex.quote(str(self.path))

    def read(self, file: File) -> bytes:
        """The file's content, checked against its hash."""
        paths = pending_path(self.path, file), self.path / file.name
        return read_checked(paths, file, "Copy the whole bundle again, or export it again.")

    def open_with(self, file: File, opener: Callable[[bytes | Path], Value]) -> Value:
        """`opener(self.read(file))`, but from its path if it lies still, which saves a copy."""
        path = self.path / file.name
        with contextlib.suppress(OSError, EdgettaError):
            before = _stamp(path)
            if sha256_of(path) == file.sha256:
                opened = opener(path)
                if _stamp(path) == before:
                    return opened
        return opener(self.read(file))

    def probes(self, model: Model) -> dict[str, np.ndarray]:
        return self.arrays(model.probes)

    def arrays(self, file: File) -> dict[str, np.ndarray]:
        return dict(np.load(io.BytesIO(self.read(file))))


def pending_path(folder: Path, file: File) -> Path:
    """Where a file waits until the manifest that names it is in place."""
    return folder / f"{TEMPORARY}{file.sha256[:16]}-{file.name}"


def kept_path(folder: Path, file: File) -> Path:
    """Where a file lies that only the previous version names."""
    return folder / f"{KEPT}{file.sha256[:16]}-{file.name}"


def read_checked(paths: Sequence[Path], file: File, fix: str) -> bytes:
    """The content of the first of `paths` that exists, which must have the file's hash."""
    for path in paths:
        try:
            content = path.read_bytes()
            break
        except OSError as error:
            if path == paths[-1] or not isinstance(error, FileNotFoundError):
                cause = f"The bundle is damaged: cannot read {path} ({error.strerror})."
                raise EdgettaError(cause, fix) from error
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise EdgettaError(
            f"{paths[-1]} is damaged or has changed since it was written, so the bundle's plans "
            "and policies do not hold for it.",
            fix,
        )
    return content


def check_format(text: str, newest: int, subject: str, remake: str) -> None:
    """Refuse JSON of a later format, before its other fields can confuse the error."""
    version = msgspec.json.decode(text, type=_Header).format_version
    if not 1 <= version <= newest:
        raise EdgettaError(
            f"{subject} format {version}, and this edgetta reads up to format {newest}.",
            f"Upgrade edgetta, or {remake} again with this version.",
        )


def open_bundle(path: str | PathLike[str]) -> StoredBundle:
    """Read and validate the manifest. Other files are checked when they are read."""
    folder = as_path(path, "A bundle")
    if is_bare_file(folder):
        raise EdgettaError(f"{folder} is a bare model file, not a bundle.", export_advice(folder))
    source = folder / MANIFEST
    try:
        with source.open("rb") as stream:
            text = stream.read(MAX_MANIFEST_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise EdgettaError(
            f"{folder} is not a bundle: there is no {source}.",
            "Give the folder that `edgetta export` wrote.",
        ) from None
    except OSError as error:
        raise EdgettaError(f"Cannot read {source}: {error.strerror}.") from error
    try:
        return StoredBundle(folder, parse_manifest(text, folder))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        if "unknown field" in str(error):
            raise EdgettaError(
                f"{source} has a field that this edgetta does not know: {error}.",
                "Correct its spelling or, if a later edgetta wrote it, upgrade.",
            ) from error
        raise EdgettaError(
            f"{source} is damaged: {error}.", "Copy the bundle again, or export it to a new folder."
        ) from error


def parse_manifest(content: bytes, folder: Path) -> Manifest:
    if len(content) > MAX_MANIFEST_BYTES:
        raise ValueError(f"it is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
    text = content.decode("utf-8-sig")
    check_format(text, FORMAT_VERSION, f"{folder} has bundle", "export the model")
    manifest = msgspec.json.decode(text, type=Manifest)
    return manifest if manifest.format_version > 2 else _from_format_2(manifest)


def _from_format_2(manifest: Manifest) -> Manifest:
    """Its streams mixed views in another way, so their temperature and threshold no longer hold."""
    policies = dict(manifest.policies)
    for name, fitted in policies.items():
        if fitted.policy.stream:
            stream = replace(fitted.policy.stream, temperature=None, accept_above=None)
            policies[name] = replace(fitted, policy=replace(fitted.policy, stream=stream))
    return replace(manifest, policies=policies)


def read_steadily(path: str | PathLike[str], use: Callable[[StoredBundle], Value]) -> Value:
    """`use(open_bundle(path))`, tried again if it failed while a writer replaced the files."""
    manifest = as_path(path, "A bundle") / MANIFEST
    for _ in range(_READ_ATTEMPTS):
        before = _stamp(manifest)
        try:
            return use(open_bundle(path))
        except EdgettaError:
            if _stamp(manifest) == before:
                raise
    raise EdgettaError(f"{manifest} keeps changing.", "Wait for the command that writes it to end.")


def _stamp(path: Path) -> tuple[int, int] | None:
    """What changes when a file is replaced or written to."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_ctime_ns
    return None


def require_features(bundle: StoredBundle, model: Model, user: str) -> None:
    """`user` names what needs them."""
    if model.features:
        return
    if model.preprocessing.pass_order is None:
        raise EdgettaError(
            f"{user} needs the model's features, and {bundle.path} was exported in format 1, "
            "without them.",
            f"Export the model again, with `edgetta export MODEL -o {bundle.argument}`, and then "
            "run `edgetta calibrate`.",
        )
    raise EdgettaError(
        f"{user} needs the model's features, and export found no last layer to take them from.",
        "Run `edgetta export` on a model that ends in a linear layer or a convolution.",
    )
