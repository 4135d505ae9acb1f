"""Makes sure that ranks have loaded the same weights, before a model uses them.

`load_state_dict` must not communicate, since ranks may take turns at it to save memory. So a load only leaves notes on
the modules that it reaches, and the ranks compare those when the model is next called or saved.
"""

from typing import Any

from torch import Tensor, nn

from sharded.comm import Group
from sharded.comm.agreement.fingerprints import checksum
from sharded.comm.agreement.verdict import first_unequal
from sharded.nn.weights import group_of_model
from sharded.nn.whole_tensors import WholeTensors
from sharded.tensor.traced import is_dense

_NOTES, _CHECKED_AT, _IS_WATCHED = "_load_notes", "_loads_checked_at", "_loads_are_compared"
_latest_note = object()  # saves a model from searching its modules at each call


def note(module: nn.Module, name: str, value: str = "") -> None:
    """Every rank must come to note the same. Any note also has the ranks compare their whole parameters."""
    global _latest_note
    vars(module).setdefault(_NOTES, {})[name] = value
    _latest_note = object()


def mark_as_compared(model: nn.Module) -> None:
    """For a model that calls `compare_loads` at each of its own calls."""
    for module in model.modules():
        vars(module)[_IS_WATCHED] = True


def is_compared(module: nn.Module) -> bool:
    return _IS_WATCHED in vars(module)


def forget(module: nn.Module, name: str) -> None:
    vars(module).get(_NOTES, {}).pop(name, None)


def fingerprint(tensor: Tensor) -> str:
    return f"{tensor.dtype} with checksum {checksum(tensor)}"


def compare_loads(model: nn.Module, *_: Any) -> None:
    """Raises on every rank, at each call, for as long as the ranks' last loads differ.

    Stored models have it as a pre-hook.
    """
    if vars(model).get(_CHECKED_AT) is _latest_note:
        return
    latest = _latest_note
    noted = {name: vars(module)[_NOTES] for name, module in model.named_modules() if vars(module).get(_NOTES)}
    if noted and (group := group_of_model(model)):
        loaded = {f"{owner}.{name}".lstrip("."): each for owner in noted for name, each in noted[owner].items()}
        loaded |= {name: fingerprint(each) for name, each in model.named_parameters() if is_dense(each)}
        _assert_equal(group, loaded)
        for notes in noted.values():
            notes.clear()
    vars(model)[_CHECKED_AT] = latest


def compare_before_saving(model: nn.Module, op: str) -> None:
    """A file holds one rank's copy of each whole tensor, beside all ranks' shards."""
    compare_loads(model)
    if group := group_of_model(model):
        group.ledger.note(op, WholeTensors(model).by_name(), thorough=True)
        group.settle(op, waits=True)


def _assert_equal(group: Group, loaded: dict[str, str]) -> None:
    reports = group.all_gather_json(loaded, "the check that every rank has loaded the same state dict or adapter")
    if found := first_unequal([dict(sorted(each.items())) for each in reports], group.global_ranks):
        raise ValueError(
            f"ranks {group.global_ranks[0]} and {found.rank} have loaded different values for {found.name}; "
            "load the same state dict or adapter on every rank"
        )
