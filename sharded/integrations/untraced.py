"""The tensors and the code of ours that Dynamo is to leave alone."""

import re
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sharded import dynamo
from sharded.nn.packed import PackedWeight
from sharded.tensor.sharded_tensor import ShardedTensor

TENSORS = (ShardedTensor, PackedWeight)

# Their code works on real tensors and real ranks, so a graph breaks where it is called.
_MODULES = re.compile(
    r"sharded\.(checkpoint|comm|debug|dispatch|features|kernels(?!\.packed\b)|launch|ops|specs\.(placing|mesh)"
    r"|tensor(?!\.traced|\.replicated)|training(?!\.muon)|nn\.weights"
    r"|integrations\.(applying|rows)|models\.(context|decoding\.joint|describe|drift|files|parallelize|planning"
    r"|quantised|randomness|replaced))\b"
)


def hide_modules(skipped_files: set[str]) -> None:
    """A call into one breaks the graph, and then runs as `dynamo.eagerly` would. Eager calls pay nothing for that."""
    for name in list(filter(_MODULES.match, sys.modules)):
        skipped_files.add(str(sys.modules[name].__file__))
        dynamo.skip_frames(sys.modules[name])


def mark_unless_hidden(
    mark_static: Callable[..., None], builder: Any, value: Tensor, *args: Any, **kwargs: Any
) -> None:
    if not dynamo.is_hidden(value):
        mark_static(builder, value, *args, **kwargs)
