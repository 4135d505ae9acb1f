"""Says whose code a module runs. Only code that we trust may see a rank's part of a tensor as a plain tensor."""

from types import ModuleType
from typing import Any

from torch import nn


def is_trusted(code: Any) -> bool:
    """Whether it is transformers' or ours. Transformers leaves hooks of its own, which only collect outputs."""
    name = code.__name__ if isinstance(code, ModuleType) else str(getattr(code, "__module__", ""))
    return name.partition(".")[0] in ("transformers", "sharded")


def runs_trusted_code(module: nn.Module) -> bool:
    """Whether the module's own class and `forward` are torch's, transformers' or ours."""
    if "forward" in vars(module):
        return False
    code = type(module), type(module).forward
    return all(is_trusted(each) or str(each.__module__).startswith("torch.nn.modules.") for each in code)


def is_transformers_model(module: nn.Module) -> bool:
    """It goes by name, since transformers is slow to import and may not be installed."""
    return any(each.__name__ == "PreTrainedModel" for each in type(module).__mro__)
