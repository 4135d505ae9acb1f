"""Linear and embedding layers whose weights are ShardedTensors."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any, ClassVar, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup

from sharded import compat, dynamo
from sharded.errors import ShapeError
from sharded.layout import Layout, Split
from sharded.nn import traced
from sharded.nn.blocks import BlockLayer
from sharded.nn.kinship import sibling_of
from sharded.nn.share import Share, column_linear, row_linear
from sharded.nn.splits import even_split, layout_along, own_buffer
from sharded.nn.trials import computes_linear
from sharded.nn.weights import Weights, device_facts
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of

Layer = TypeVar("Layer", bound="ParallelLayer")


class ParallelLayer(traced.Traceable):
    """Has the `state_dict` keys of the module that it was made from."""

    _replaces: ClassVar[type[nn.Module]]

    def __init__(self, module: Any, weights: Weights) -> None:
        nn.Module.__init__(self)  # and not the stock class's, which would make weights
        self.training = module.training

    @classmethod
    def from_module(cls: type[Layer], module: nn.Module, process_group: ProcessGroup | None = None) -> Layer:
        """Makes the parallel twin of a stock layer, with rank 0's weights. Every rank must call this.

        Args:
            module: The layer to replace. It is left as it is.
            process_group: The ranks to split it over. It defaults to all of them.

        Example:
            >>> twin = sharded.nn.ColumnParallelLinear.from_module(torch.nn.Linear(4, 6))
            >>> list(twin.state_dict())
            ['weight', 'bias']
        """
        weights = Weights(process_group)

        def check() -> tuple[None, dict[str, Any]]:
            cls._check(module)
            return None, device_facts(module, weights.group)

        weights.group.run_and_agree("from_module", check)
        return cls(module, weights)

    @classmethod
    def _check(cls, module: nn.Module) -> None:
        """Raises ValueError unless this class computes what `module` does."""
        check_float(module)
        if not cls._is_stock(module):
            raise ValueError(
                f"{cls.__name__} replaces a stock nn.{cls._replaces.__name__}, not {type(module).__name__}"
            )
        cls._check_unmodified(module)

    @classmethod
    def _is_stock(cls, module: nn.Module) -> bool:
        return isinstance(module, cls._replaces) and type(module).forward is cls._replaces.forward

    @classmethod
    def _check_unmodified(cls, module: nn.Module) -> None:
        if compat.has_forward_hooks(module) or "forward" in vars(module):
            raise ValueError(f"this {type(module).__name__} has forward hooks, which {cls.__name__} would drop")
        extras = [name for name in module.state_dict() if name not in ("weight", "bias")]
        if extras:
            raise ValueError(f"this {type(module).__name__} also holds {extras}, which {cls.__name__} would drop")


def check_float(module: nn.Module) -> None:
    if "quantized" in type(module).__module__:
        raise ValueError("it is quantised; it must have plain float parameters")
    for name, parameter in module.named_parameters(recurse=False):
        is_float = (parameter.is_floating_point() or parameter.is_complex()) and parameter.itemsize > 1
        if type(parameter) is not nn.Parameter or not is_float:
            raise ValueError(f"its {name} is quantised, lazy or sharded already; it must be a plain float parameter")


# Other libraries' linear layers whose weight is [in, out], by module and class name. `sharded.install` fills it.
TRANSPOSED_LINEARS: set[tuple[str, str]] = set()


def is_transposed(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in TRANSPOSED_LINEARS


class ParallelLinear(ParallelLayer, BlockLayer, metaclass=ABCMeta):
    _replaces = nn.Linear
    _splits_input: ClassVar[bool]
    weight: Any  # a ShardedTensor, unless the user has replaced or quantised it
    bias: Any

    def __init__(self, module: Any, weights: Weights, features: Split | None = None) -> None:
        super().__init__(module, weights)
        group, transposed, dim = weights.group, is_transposed(module), self._split_dim(module)
        rows, columns = module.weight.shape
        self.in_features, self.out_features = (rows, columns) if transposed else (columns, rows)
        features = features or even_split(group, module.weight.shape[dim])
        self.weight = weights.split(module.weight, dim, features)
        if self._splits_input:
            self.register_parameter("bias", weights.whole(module.bias))
            bias_layout = Layout(group.grid, (self.out_features,))
        else:
            self.register_parameter("bias", weights.split(module.bias, 0, features))
            bias_layout = layout_along(group, (self.out_features,), 0, features)
        layouts, has_features = (form_of(self.weight).layout, bias_layout), features.sizes[group.rank] > 0
        self._share = Share(group, features, *layouts, self.in_features, transposed, has_features)
        if transposed:
            classes: Any = type(self), type(module)
            self.__class__ = sibling_of(*classes)
            self.nx, self.nf = self.in_features, self.out_features  # Conv1D's names for them

    @classmethod
    def _split_dim(cls, module: nn.Module) -> int:
        input_dim, output_dim = (0, 1) if is_transposed(module) else (1, 0)
        return input_dim if cls._splits_input else output_dim

    @classmethod
    def _is_stock(cls, module: nn.Module) -> bool:
        if is_transposed(module) or super()._is_stock(module):
            return True
        return isinstance(module, nn.Linear) and computes_linear(module)

    def _traced_operands(self, input: Tensor) -> tuple[Tensor, Any, Any] | None:
        """The input, and this rank's weight and bias. None means that the graph must break here."""
        parameters, share = compat.weight_and_bias(self), self._share
        if not self._may_trace(input):
            return None
        weight = traced.buffer_of(parameters[0], share.weight)
        bias = None if parameters[1] is None else traced.buffer_of(parameters[1], share.bias)
        if weight is None or (bias is None and parameters[1] is not None):
            return None
        return traced.depending_on(input, parameters), weight, bias

    def extra_repr(self) -> str:
        """The text between the brackets when the layer is printed.

        Example:
            >>> sharded.nn.RowParallelLinear.from_module(torch.nn.Linear(4, 6))
            RowParallelLinear(in_features=4, out_features=6, bias=True)
        """
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class ColumnParallelLinear(ParallelLinear, nn.Linear):
    """An `nn.Linear` whose output features are split over the ranks. Make one with `from_module`.

    Example:
        >>> layer = sharded.nn.ColumnParallelLinear.from_module(torch.nn.Linear(4, 6))
        >>> layer.weight.shape, layer.weight.local_tensor().shape
        (torch.Size([6, 4]), torch.Size([3, 4]))
    """

    _splits_input = False

    def forward(self, input: Tensor) -> Tensor:
        """Gives a result that is split on its last dim.

        Args:
            input: A plain tensor, or a ShardedTensor, which is gathered first.

        Example:
            >>> layer = sharded.nn.ColumnParallelLinear.from_module(torch.nn.Linear(4, 6))
            >>> layer(torch.ones(5, 4)).local_tensor().shape
            torch.Size([5, 3])
        """
        block, index = self._block, self._sibling_index
        if index is not None and block is not None and block.shares_products and type(input) is Tensor:
            result = block.siblings.result(index, input)
            if result is not None:
                return result
        if is_compiling():
            return self._traced_forward(input)
        return column_linear(input, *compat.weight_and_bias(self), self._share, block)

    def _traced_forward(self, input: Tensor) -> Tensor:
        share, block = self._share, self._block
        if not (operands := self._traced_operands(input)):
            return dynamo.eagerly(column_linear, input, *compat.weight_and_bias(self), share, block)
        input, weight, bias = operands
        share.check(input, weight)
        out = traced.linear(input, [weight.T if share.transposed else weight], bias)
        return out if block is not None and block.local else _traced_features(out, share)

    def _call_wrapper(self, wrapper: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        share, result = self._share, wrapper(input, *args, **kwargs)
        if not isinstance(result, Tensor) or result.shape[-1:] != (share.features.length,):
            raise ShapeError(f"a wrapper around a column layer must give a tensor with {self.out_features} features")
        if is_compiling() and self._may_trace(result):
            return traced.own_part(result, -1, share.features, share.group)
        return own_buffer(share.group, result, result.ndim - 1, share.features, "linear").contiguous()


class RowParallelLinear(ParallelLinear, nn.Linear):
    """An `nn.Linear` whose input features are split over the ranks. Make one with `from_module`.

    Example:
        >>> layer = sharded.nn.RowParallelLinear.from_module(torch.nn.Linear(4, 6))
        >>> layer.weight.shape, layer.weight.local_tensor().shape
        (torch.Size([6, 4]), torch.Size([6, 2]))
    """

    _splits_input = True

    def forward(self, input: Tensor) -> Tensor:
        """Gives a pending sum, which the next norm or `full_tensor` reduces.

        Args:
            input: A plain tensor or a ShardedTensor. The result of a column layer needs no communication.

        Example:
            >>> layer = sharded.nn.RowParallelLinear.from_module(torch.nn.Linear(4, 6))
            >>> layer(torch.ones(5, 4))
            ShardedTensor([5, 6] with a pending sum, torch.float32, cpu)
        """
        local = self._block is not None and self._block.local
        if is_compiling():
            return self._traced_forward(input, local)
        return row_linear(input, *compat.weight_and_bias(self), self._share, local)

    def _traced_forward(self, input: Tensor, local: bool) -> Tensor:
        share, group = self._share, self._share.group
        if not (operands := self._traced_operands(input)):
            return dynamo.eagerly(row_linear, input, *compat.weight_and_bias(self), share, local)
        input, weight, bias = operands
        if not local:
            share.check(input, weight)
            input = traced.own_part(input, -1, share.features, group)
        else:
            input = share.owned(input)
        weight = weight.T if share.transposed else weight
        return traced.summed_linear(input, weight, bias if group.rank == 0 else None, group)

    def _call_wrapper(self, wrapper: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() and self._may_trace(input):
            input = _traced_features(input, self._share)
        elif type(input) is Tensor:
            input = self._share.all_features(input)
        return wrapper(input, *args, **kwargs)


def _traced_features(local: Tensor, share: Share) -> Tensor:
    """As `Share.all_features`, but whole."""
    return traced.joined(share.owned(local), local.ndim - 1, share.features, share.group, "full_tensor")


_EMBEDDING_OPTIONS = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}


class VocabParallelEmbedding(ParallelLayer, nn.Embedding):
    """An `nn.Embedding` whose vocabulary is split over the ranks. Make one with `from_module`.

    Example:
        >>> layer = sharded.nn.VocabParallelEmbedding.from_module(torch.nn.Embedding(10, 4))
        >>> layer.weight.local_tensor().shape
        torch.Size([5, 4])
    """

    _replaces = nn.Embedding

    def __init__(self, module: nn.Embedding, weights: Weights) -> None:
        super().__init__(module, weights)
        self.num_embeddings, self.embedding_dim = module.num_embeddings, module.embedding_dim
        self.padding_idx = module.padding_idx
        vars(self).update(_EMBEDDING_OPTIONS, scale_grad_by_freq=module.scale_grad_by_freq)
        self.weight = weights.split(module.weight, 0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_EMBEDDING_OPTIONS | state)  # older pickles lack them

    @classmethod
    def _check(cls, module: nn.Module) -> None:
        super()._check(module)
        if module.max_norm is not None:
            raise ValueError("an embedding with max_norm rewrites its weight, and can't be split")

    def forward(self, input: Tensor) -> Tensor:
        """Gives a pending sum, to which each rank adds the rows that it holds.

        Args:
            input: The token ids, which must be the same on every rank.

        Example:
            >>> layer = sharded.nn.VocabParallelEmbedding.from_module(torch.nn.Embedding(10, 4))
            >>> layer(torch.tensor([1, 7, 9]))
            ShardedTensor([3, 4] with a pending sum, torch.float32, cpu)
        """
        if is_compiling() and self._may_trace(input) and isinstance(self.weight, ShardedTensor):
            return traced.embedding(input, self.weight)
        ids = input.full_tensor() if isinstance(input, ShardedTensor) else input
        return F.embedding(ids, self.weight, self.padding_idx, scale_grad_by_freq=self.scale_grad_by_freq)

    def extra_repr(self) -> str:
        """The text between the brackets when the layer is printed.

        Example:
            >>> sharded.nn.VocabParallelEmbedding.from_module(torch.nn.Embedding(10, 4))
            VocabParallelEmbedding(10, 4)
        """
        return f"{self.num_embeddings}, {self.embedding_dim}"
