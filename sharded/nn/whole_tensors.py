"""Finds a model's parameters and buffers that are not split, and so must be equal on all ranks.

Buffers of integers are left out, since a rank may count something of its own in one.
"""

from typing import Any

from torch import Tensor, nn

from sharded import compat
from sharded.tensor.traced import is_dense

_WAS_SEARCHED = "_searched_for_whole_tensors"
_latest_change = object()


def watch(module: nn.Module, name: str, value: Any) -> None:
    """Torch calls this whenever any module is given a child, a parameter or a buffer."""
    global _latest_change
    # Some models replace a buffer at each call.
    if _WAS_SEARCHED in module.__dict__ and _entry(compat.buffer_table(module), name) is None:
        _latest_change = object()


def _entry(table: Any, key: str) -> Any:
    return table[key] if key in table else None  # noqa: SIM401  # a scripted module's table has no `get`


class WholeTensors:
    """Searches the modules again only when one has changed, since a search at each call would slow decoding."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._search()

    def by_name(self) -> dict[str, Tensor]:
        if self._searched_at is not _latest_change:
            self._search()
        return {name: _entry(table, key) for name, table, key in self._places}

    def _search(self) -> None:
        self._searched_at, places = _latest_change, {}
        for owner, module in self._model.named_modules():
            vars(module)[_WAS_SEARCHED] = None
            for kind, table in ("parameter", compat.parameter_table(module)), ("buffer", compat.buffer_table(module)):
                for key, tensor in table.items():
                    if is_dense(tensor) and tensor.is_floating_point():
                        places[f"the {kind} {f'{owner}.{key}'.lstrip('.')}"] = table, key
        # A module that registers them in the order of a set has another order on each rank.
        self._places = [(name, *places[name]) for name in sorted(places)]
