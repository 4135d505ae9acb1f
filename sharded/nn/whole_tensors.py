"""Finds a model's parameters and buffers that are not split, and so must be equal on all ranks.

Buffers of integers are left out, since a rank may count something of its own in one.
"""

from itertools import chain

from torch import Tensor, nn

from sharded import compat
from sharded.tensor.traced import is_dense


class WholeTensors:
    """Searches the modules again only when one has changed, since a search at each call would slow decoding."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tables: list[dict] = []
        self._contents: list[int] | None = None
        self._places: list[tuple[str, dict, str]] = []

    def by_name(self) -> dict[str, Tensor]:
        if self._current_contents() != self._contents:
            self._search()
        return {name: table.get(key) for name, table, key in self._places}  # type: ignore[misc]

    def _current_contents(self) -> list[int]:
        return list(map(id, chain.from_iterable(map(dict.values, self._tables))))

    def _search(self) -> None:
        self._tables, places = [], {}
        for owner, module in self._model.named_modules():
            own = {"parameter": compat.parameter_table(module), "buffer": compat.buffer_table(module)}
            self._tables += [*own.values(), compat.child_table(module)]
            for kind, table in own.items():
                for key in filter(lambda key: is_dense(table[key]) and table[key].is_floating_point(), table):
                    places[f"the {kind} {f'{owner}.{key}'.lstrip('.')}"] = table, key
        # A module that registers them in the order of a set has another order on each rank.
        self._places = [(name, *places[name]) for name in sorted(places)]
        self._contents = self._current_contents()
