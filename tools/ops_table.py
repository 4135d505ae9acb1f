"""Writes docs/ops.md from the registry. Usage: python tools/ops_table.py"""

import inspect
import sys
from pathlib import Path

import sharded  # noqa: F401 (registers the ops)
from sharded.dispatch.registry import REGISTRY

INTRODUCTION = """\
# Ops

<!-- Written by tools/ops_table.py from the registry. -->

Each op works as a function, a method, an operator and in place, wherever torch has that form, and takes `out=`. The
tables give what it communicates when its operands lie alike. Where they don't, the smaller operand moves; the target
of an in-place op never does. A pending sum is reduced first, unless the table says otherwise.

## Ops without a rule

Any other op, and any call that an op's rule doesn't cover, gathers its operands on every rank, runs, and gives a
`FallbackWarning` that names the op and the bytes. To make that an error:

```python
warnings.simplefilter("error", sharded.FallbackWarning)
```

Its results are plain tensors. A write to an operand is carried back to the shards, and a view comes back as a
read-only snapshot. These raise `ShardingError`: changing a tensor's shape in place (`t_`, `resize_`, or an `out` of
another shape), reaching for its memory (`data_ptr`, `storage`, DLPack), `as_strided` on a view, writing two
operands that overlap, and gradient hooks.
"""


def short_name(func: object, name: str) -> str:
    module = getattr(func, "__module__", None) or ""
    prefixes = {"torch._C._linalg": "linalg.", "torch._C._fft": "fft.", "torch.nn.init": "nn.init."}
    return prefixes.get(module, "") + name


def render() -> str:
    families: dict[str, dict[str, set[str]]] = {}
    for name, func, source in REGISTRY:
        if source.__doc__:
            rows = families.setdefault(source.__module__, {})
            rows.setdefault(" ".join(inspect.cleandoc(source.__doc__).split()), set()).add(short_name(func, name))
    sections = [INTRODUCTION]
    for module, rows in sorted(families.items()):
        every = set().union(*rows.values())
        title = module.rpartition(".")[2].replace("_", " ").capitalize()
        lines = [f"## {title}", "", " ".join((sys.modules[module].__doc__ or "").split()), ""]
        lines += ["| Ops | What travels |", "|---|---|"]
        for communication, names in rows.items():
            named = [name for name in sorted(names) if not name.startswith("__")] or sorted(names)
            listed = [f"`{name}`" for name in named if not (name.endswith("_") and name[:-1] in every)]
            lines.append(f"| {', '.join(listed)} | {communication} |")
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/ops.md").write_text(render())
