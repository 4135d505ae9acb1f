"""Splitting replaces parameters. An optimizer that holds the old ones would go on without a word, and train nothing."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from sharded.errors import ShardingError

Function = TypeVar("Function", bound=Callable[..., Any])


class _Replacement(NamedTuple):
    name: str
    successor: Tensor
    was_frozen: bool


_replaced = WeakIdKeyDictionary()  # by the old parameter, until that dies or gets a gradient
_hooks: list[RemovableHandle] = []


def replaces_parameters(split: Function) -> Function:
    """For a function that changes the module which is its first argument."""

    @wraps(split)
    def run(*args: Any, **kwargs: Any) -> Any:
        module = args[0] if args else kwargs.get("model", kwargs.get("module"))
        before = dict(module.named_parameters()) if isinstance(module, nn.Module) else {}
        result = split(*args, **kwargs)
        _note(before, dict(cast(nn.Module, module).named_parameters(remove_duplicate=False)))
        before.clear()
        _watch_optimizers_if_needed()
        return result

    return cast(Function, run)


def _note(before: dict[str, nn.Parameter], after: dict[str, nn.Parameter]) -> None:
    for name, old in before.items():
        if after.get(name, old) is not old:
            _replaced[old] = _Replacement(name, after[name], not old.requires_grad)
            if old.requires_grad:
                old.register_hook(_Forget(old))


class _Forget:
    """The hook of an old parameter. If it gets a gradient, a plain model shares it and still trains it."""

    __torch_unserializable__ = True  # or pickling the parameter would warn

    def __init__(self, old: Tensor) -> None:
        self._old = WeakIdRef(old)

    def __call__(self, gradient: Tensor) -> None:
        if (old := self._old()) is not None:
            _replaced.pop(old, None)


def _watch_optimizers_if_needed() -> None:
    """Usually no old parameter outlives the split, and optimizers get no hook."""
    while _hooks:
        _hooks.pop().remove()
    if _replaced:
        _hooks.append(register_optimizer_step_pre_hook(partial(_check, False)))
        _hooks.append(register_optimizer_step_post_hook(partial(_check, True)))


def _check(has_closure: bool, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
    """A step with a closure makes its own gradients, and so is checked afterwards."""
    if not _replaced or has_closure != any(map(callable, (*args[1:], *kwargs.values()))):
        return
    parameters = {id(each): each for group in optimizer.param_groups for each in group["params"]}
    for old in parameters.values():
        found = _replaced.get(old)
        is_skipped = found and found.successor.requires_grad and id(found.successor) not in parameters
        if is_skipped and not (found.was_frozen and old.requires_grad):  # a plain model has thawed it
            raise ShardingError(
                f"this {type(optimizer).__name__} holds the parameter that {found.name} was before the model was "
                "split, and so would never train it; make the optimizer after parallelize or shard_parameter. To keep "
                "its state, load this one's state_dict() into the new one"
            )
