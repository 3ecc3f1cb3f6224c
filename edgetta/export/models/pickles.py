"""Loading a torch file with none of its code run, whatever objects lie beside the weights."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgetta.errors import EdgettaError, brief

SAVE_WEIGHTS = (
    'Where you trained it, run torch.save(model.state_dict(), "weights.pt"), and give that file.'
)
_MOST_STAND_INS = 200


class StandIn:
    """Takes the place of a class or a function that a file names. It only keeps its state."""

    state: Any = None

    def __new__(cls, *_: object) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Items(list[Any]):
    """For subclasses of list, which a pickle appends to."""

    def __init__(self, *_: object) -> None:
        super().__init__()

    def __setstate__(self, _: Any) -> None:
        pass


class _Entries:
    """For subclasses of dict. torch sets entries in the exact types that it knows alone."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def load_inertly(path: Path) -> tuple[Any, list[str]]:
    """The file's content, and the names that got stand-ins.

    torch's own safe loader does the reading. It stops at each name that it does not know, and at
    each stand-in of the wrong kind, and says which.
    """
    kinds: dict[str, type] = {}
    for _ in range(_MOST_STAND_INS):
        stand_ins = [type(f"StandIn{at}", (kind,), {}) for at, kind in enumerate(kinds.values())]
        # torch leaves "builtins." out of its messages.
        allowed = [
            (made, prefix + name)
            for made, name in zip(stand_ins, kinds, strict=True)
            for prefix in ("", "builtins.")
        ]
        try:
            with (
                warnings.catch_warnings(),
                torch.serialization.safe_globals(_plain_values() + allowed),
            ):
                warnings.simplefilter("ignore")
                mapped = zipfile.is_zipfile(path)  # so that another try does not read the weights
                return torch.load(path, "cpu", weights_only=True, mmap=mapped), list(kinds)
        except Exception as error:  # a damaged pickle can raise nearly anything
            unknown = re.search(r"Unsupported global: GLOBAL (\S+) ", str(error))
            misfit = re.search(r"Can only (append|SETITEM).*StandIn(\d+)", str(error))
            if unknown and unknown[1] not in kinds:
                kinds[unknown[1]] = StandIn
            elif misfit and kinds[name := list(kinds)[int(misfit[2])]] is StandIn:
                kinds[name] = _Items if misfit[1] == "append" else _Entries
            else:
                raise _unreadable(path, error) from error
    raise EdgettaError(
        f"{path} holds over {_MOST_STAND_INS} kinds of pickled object.", SAVE_WEIGHTS
    )


def plain(value: Any, depth: int = 4) -> Any:
    """Settings as dictionaries and lists, out of namespaces, arrays and OmegaConf's nodes."""
    if isinstance(value, StandIn) and isinstance(state := value.state, dict):
        value = state.get("_content", state.get("_val", state.get("items", state)))
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, np.ndarray | np.generic | torch.Tensor) and value.ndim <= 1:
        return value.tolist()
    if depth and isinstance(value, Mapping):
        return {key: plain(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [plain(item, depth - 1) for item in value]
    return value


def _plain_values() -> list[Any]:
    """Inert types whose values matter: a script's arguments, and numpy's numbers."""
    scalar, array = np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]
    return [
        argparse.Namespace,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in np.typecodes["All"]},
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        *((array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    ]


def _unreadable(path: Path, error: Exception) -> EdgettaError:
    if "TorchScript" in str(error):
        return EdgettaError(
            f"{path} is a TorchScript program, not weights.",
            "If you trust it, run torch.save(torch.jit.load(FILE).state_dict(), "
            '"weights.pt"), and give that file.',
        )
    if blocked := re.search(r"GLOBAL (\S+)", str(error)):
        return EdgettaError(
            f"{path} holds a pickled object ({blocked[1]}), and loading it could run any code.",
            SAVE_WEIGHTS,
        )
    with path.open("rb") as stream:
        is_pickle = stream.read(1) == pickle.PROTO
    # An archive whose directory is there was not cut short.
    if zipfile.is_zipfile(path) or (is_pickle and isinstance(error, pickle.UnpicklingError)):
        reason = re.search(r"WeightsUnpickler error:\s*(.*)", str(error))
        return EdgettaError(
            f"torch's safe loader cannot read {path} ({reason[1] if reason else brief(error)}).",
            "It needs the default pickle protocol, and in torch's old format no pickled "
            f"object that is a module. {SAVE_WEIGHTS}",
        )
    return damaged(path, error)


def damaged(path: Path, error: Exception) -> EdgettaError:
    cause = "not a pickle of weights" if isinstance(error, pickle.UnpicklingError) else brief(error)
    return EdgettaError(
        f"{path} is damaged, or is not a torch or safetensors checkpoint ({cause}).",
        "Copy or save it again.",
    )
