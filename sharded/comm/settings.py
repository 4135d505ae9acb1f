"""The environment variables. Importing never fails on a bad value: the first use of the library reports it."""

import os

from sharded.kernels.native import setting

# The first choice is the default.
_CHOICES = {"SHARDED_KERNELS": ("1", "0"), "SHARDED_TRANSPORT": ("auto", "torch"), "SHARDED_CHECK": ("0", "1")}

# Read once, so that ops which are registered without the check pay nothing for it.
CHECKING = os.environ.get("SHARDED_CHECK", "").strip() == "1"


def read() -> dict[str, str]:
    """Raises ValueError if any of them is bad."""
    return {name: setting(name, choices) for name, choices in _CHOICES.items()}
