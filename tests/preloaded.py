"""What the shared ranks have imported already as they fork. Each would spend seconds on it."""

import gc
import importlib
from contextlib import suppress

# Ours comes first, so that it has to patch the others as they are imported.
MODULES = [
    "sharded",
    "pytest",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint.state_dict",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "peft",
    "transformers.trainer",
]

gc.disable()
for name in MODULES:
    with suppress(ImportError):  # the tests that need it will say so
        importlib.import_module(name)
gc.freeze()  # or each full collection would take half a second, and copy the memory that the ranks share
gc.enable()
