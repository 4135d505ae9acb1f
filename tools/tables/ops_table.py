"""Writes docs/ops.md from the registry. Usage: python -m tools.tables.ops_table"""

import sys
from pathlib import Path

import sharded  # noqa: F401 (registers the ops)
from sharded.dispatch.registry import REGISTRY

INTRODUCTION = """\
# Ops

<!-- Written by tools/tables/ops_table.py from the registry. -->

This page lists the ops that have a sharding rule, and says what each one communicates. [Concepts](concepts.md) defines
its terms.

Each op works as a function, as a method, as an operator and in place, wherever torch has that form, and it takes
`out=`. The tables assume that all operands are split alike. If they are not, the smaller operand moves first, but the
target of an in-place op never moves. A pending sum is reduced first, unless the table says otherwise.
In fp16, a product [leaves no pending sum](tensors.md#sums-in-fp16).

A fused weight, or one with repeated heads, has [segments](models.md#fused-and-repeated-weights). Pointwise ops, casts,
most views and indexed writes work on the segments as they are. Other ops run on a copy that is joined first.

## Ops without a rule

Any other op still works, and so does any call that an op's rule doesn't cover. It gathers its operands on every rank,
runs torch's own op, and gives a `FallbackWarning` that names the op and the bytes. A pending sum that is not split
is only reduced, with no warning. To make the warning an error:

```python
warnings.simplefilter("error", sharded.FallbackWarning)
```

The results of such an op are plain tensors. If it writes to an operand, the write is carried back to the shards. If it
returns a view, you get a read-only snapshot.

A few things can't be done with a gathered copy, and raise `ShardingError`:

- changing a tensor's shape in place, as `t_`, `resize_` or an `out` of another shape would;
- reaching for its memory, as `data_ptr`, `storage` and DLPack do;
- `as_strided` on a view;
- writing to two operands that overlap;
- a collective of `torch.distributed` with `async_op=True`.
"""


def short_name(func: object, name: str) -> str:
    module = getattr(func, "__module__", None) or ""
    prefixes = {"torch._C._linalg": "linalg.", "torch._C._fft": "fft.", "torch.nn.init": "nn.init."}
    return prefixes.get(module, "") + name


def render() -> str:
    families: dict[str, dict[str, set[str]]] = {}
    for name, func, source in REGISTRY:
        if not source.__doc__:
            raise ValueError(f"{source.__name__} needs a docstring that says what {name} communicates")
        rows = families.setdefault(source.__module__, {})
        rows.setdefault(" ".join(source.__doc__.split()), set()).add(short_name(func, name))
    sections = [INTRODUCTION]
    for module, rows in sorted(families.items()):
        every = set().union(*rows.values())
        title = module.rpartition(".")[2].replace("_", " ").capitalize()
        lines = [f"## {title}", "", " ".join((sys.modules[module].__doc__ or "").split()), ""]
        lines += ["| Ops | Communication |", "|---|---|"]
        for communication, names in rows.items():
            named = [name for name in sorted(names) if not name.startswith("_")] or sorted(names)
            listed = [f"`{name}`" for name in named if not (name.endswith("_") and name[:-1] in every)]
            lines.append(f"| {', '.join(listed)} | {communication} |")
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    (Path(__file__).parents[2] / "docs/ops.md").write_text(render())
