"""Copies of modules that may be run without leaving a trace, and arguments to run them on."""

import copy
import inspect
import logging
import mmap
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from sharded import compat

Arguments = tuple[tuple, dict[str, Any]]

_BATCH, _TOKENS = 2, 5
_LARGEST_COPY = 1 << 22
_DEEPEST_OBJECT = 2  # of those inside each other, such as a cache's layers. Beyond that lie loggers and data sets.

one_at_a_time = threading.RLock()  # or a thread would put back the process's settings as another had changed them


@contextmanager
def unseen() -> Iterator[None]:
    """Hides this thread's ops from modes, autocast and autograd."""
    with (
        compat.without_torch_functions(),
        compat.without_dispatch_modes(),
        compat.without_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


@contextmanager
def without_a_trace() -> Iterator[None]:
    """Runs code unseen and uncompiled, without its warnings, and puts torch's generator back."""
    with one_at_a_time, unseen(), warnings.catch_warnings(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        for logger in map(logging.getLogger, {"diffusers", "transformers"} & sys.modules.keys()):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def weights_at_rest(model: nn.Module) -> Iterator[None]:
    """In training mode, reading a parametrised weight may change its state, as that of a spectral norm."""
    lists = [each for each in model.modules() if isinstance(each, nn.utils.parametrize.ParametrizationList)]
    with ExitStack() as stack:
        for module in {module for each in lists for module in each.modules()}:
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield


class Copier:
    """Copies modules and all that they could change. A copy is in eval mode and has no hooks, and no real weights.

    `call_for` gets a module and its copy, and returns what a call of that copy is to run.
    """

    def __init__(
        self, call_for: Callable[[nn.Module, nn.Module], Callable[..., Any]] = lambda _, twin: twin.forward
    ) -> None:
        self._call_for = call_for
        self.held: set[int] = set()  # the ids of what it met outside the modules' tables of children and parameters
        self._copies: dict[int, tuple[Any, Any]] = {}  # the original is kept too, so that its id is not reused

    def __call__(self, value: Any, depth: int = 0) -> Any:
        if value is None or isinstance(value, str | int | float | type | Enum | ModuleType):
            return value
        self.held.add(id(value))
        return self._once(value, depth)

    @property
    def originals(self) -> list[Any]:
        return [original for original, _ in self._copies.values()]

    def _once(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._copies:
            self._keep(value, value)  # for one that holds itself
            self._keep(value, self._copy(value, depth))
        return self._copies[id(value)][1]

    def _keep(self, value: Any, twin: Any) -> Any:
        self._copies[id(value)] = value, twin
        return twin

    def _copy(self, value: Any, depth: int) -> Any:
        inner = partial(self, depth=depth)
        if isinstance(value, Tensor):
            return _on_cpu(value)
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, dict):
            twin = self._keep(value, copy.copy(value))
            for key, item in value.items():
                if (new := inner(item)) is not item:
                    twin[key] = new
            return twin
        if type(value) in (list, tuple, set, deque):
            return type(value)(map(inner, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(inner, value))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, inner(value.__self__))
        if isinstance(value, partial):
            return partial(inner(value.func), *inner(value.args), **inner(value.keywords))
        if isinstance(value, FunctionType):
            return self._function(value, depth) if value.__closure__ else value
        if isinstance(value, torch.Generator):
            return torch.Generator()
        if type(value).__module__.partition(".")[0] in ("numpy", "random"):
            return copy.deepcopy(value)
        # The finaliser of a copy could close the original's files.
        if type(getattr(value, "__dict__", None)) is dict and depth < _DEEPEST_OBJECT and not hasattr(value, "__del__"):
            try:
                twin = self._keep(value, object.__new__(type(value)))
            except TypeError:  # a type of native code
                return value
            vars(twin).update({name: self(item, depth + 1) for name, item in vars(value).items()})
            return twin
        return value

    def _module(self, module: nn.Module) -> nn.Module:
        twin = self._keep(module, object.__new__(type(module)))
        blank = vars(nn.Module())
        state = {name: self(each) for name, each in vars(module).items() if name not in blank}
        # In eval mode, torch's encoder is one op that doesn't call its layers.
        vars(twin).update(state | blank, training=isinstance(module, nn.TransformerEncoderLayer))
        compat.forget_compiled_call(twin)
        for table in compat.child_table, compat.parameter_table, compat.buffer_table:
            table(twin).update({name: self._once(each) for name, each in table(module).items()})
        config: Any = vars(twin).get("config")
        if hasattr(config, "_attn_implementation_internal") and config is not module.config:  # of transformers
            vars(config)["_attn_implementation_internal"] = "eager"
        compat.set_call_with_hooks(twin, self._call_for(module, twin))
        return twin

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        """A lambda may call the modules that it was written in."""
        cells = tuple(CellType(self(cell.cell_contents, depth)) for cell in function.__closure__ or ())
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin


def held_elsewhere(model: nn.Module) -> set[int]:
    """The ids of the modules and parameters that the model also holds in other ways, such as in a plain list."""
    copier = Copier()
    with unseen(), suppress(Exception):  # it may hold anything
        copier(model)
    return copier.held - {id(model)}


def _on_cpu(tensor: Tensor) -> Tensor:
    """Floats become float32. Only small buffers and arguments keep their values, which may be sizes or indices."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    if type(tensor) is Tensor and not tensor.is_meta and tensor.numel() <= _LARGEST_COPY:
        return tensor.detach().to("cpu", dtype, copy=True)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(torch.tensor(tensor.is_floating_point(), dtype=dtype).expand(tensor.shape), False)
    # Such as a cache, which then takes memory only where it is used.
    zeros = mmap.mmap(-1, (tensor.numel() + 1) * dtype.itemsize)
    return torch.frombuffer(zeros, dtype=dtype)[: tensor.numel()].view(tensor.shape)


def guesses(module: nn.Module, widths: Sequence[int]) -> Generator[Arguments, Any, None]:
    """Makes up arguments, and is told of each try how far it came. It changes one at a time, and keeps what helps.

    That is a tuple which starts with the number of layers that it reached. `widths` are those of the layers' inputs.
    """
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)][1:]
    tokens, ids = torch.ones(_BATCH, _TOKENS, widths[0]), torch.zeros(_BATCH, _TOKENS, dtype=torch.int64)
    vector, mask = torch.ones(_BATCH, widths[0]), torch.ones(_BATCH, 1, _TOKENS, _TOKENS)
    firsts = [ids, *(torch.ones(_BATCH, _TOKENS, width) for width in list(dict.fromkeys(widths))[1:3]), vector]
    firsts.append(tokens.unsqueeze(1))
    if any(isinstance(each, nn.Conv2d) for each in module.children()):
        firsts.append(torch.ones(_BATCH, widths[0], 4, 4))
    kinds: list[Any] = [tokens, None, vector, ids, torch.ones(_BATCH, 1, 1, 1), {}, 0, mask]
    names = [each.name for each in named if each.default is each.empty or each.default is None]
    changes: list[tuple[str, Any]] = [(name, kind) for kind in kinds for name in names]

    best: dict[str, Any] = {"": tokens} | {each.name: tokens for each in named if each.default is each.empty}
    furthest = yield (tokens,), {name: each for name, each in best.items() if name}
    of_first = [("", each) for each in firsts]
    changes = changes + of_first if furthest[0] else of_first + changes
    untried = deque(changes)
    while untried:
        name, value = untried.popleft()
        if best.get(name) is not value:
            given = best | {name: value}
            reached = yield (given[""],), {name: each for name, each in given.items() if name}
            if reached > furthest:
                best, furthest = given, reached
                untried = deque(each for each in changes if each[0] != name)
