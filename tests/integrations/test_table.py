"""The table of patches applies on the installed releases, and a release that lacks a target costs only its feature."""

import inspect
import re
from types import ModuleType

import pytest

from sharded import ShardingError, features
from sharded.features import Feature
from sharded.integrations import wrapping
from sharded.integrations.rows import Patch, is_older, locate
from sharded.integrations.table import TABLE
from tests.commands import python
from tests.ranks import on_cpus


def test_each_feature_has_one_entry_and_each_row_a_reason():
    assert sorted(each.feature.name for each in TABLE) == sorted(each.name for each in Feature)
    assert all(re.fullmatch(r"\S+( \S+){2,}\.", row.why) for each in TABLE for row in each.rows)


@on_cpus(1)
def test_every_row_applies():
    for integration in TABLE:
        if integration.needs and is_older(integration.package, integration.needs):
            with pytest.raises(ShardingError, match=f"needs {integration.package} {integration.needs} or later"):
                features.require(integration.feature)
            continue
        features.require(integration.feature)
        for target in integration.entries:
            locate(target)
        for row in integration.rows:
            if row not in integration.rows_for_this_release():
                with pytest.raises(AttributeError):  # or else `since` is too late, and the patch is left out
                    locate(row.target)
            elif isinstance(row, Patch):
                assert wrapping.replacement_of(*locate(row.target)) is row.replacement, row.target


def test_a_function_that_was_imported_by_name_is_patched_too():
    module = ModuleType("library")
    exec(
        "UNIT = 10\ndef scale(x, factor=2, *, offset=1):\n    'Scales.'\n    return x * factor * UNIT + offset",
        vars(module),
    )
    imported, signature = module.scale, inspect.signature(module.scale)
    wrapping.inside(module, "scale", lambda original, /, x, *args, **kwargs: -original(x, *args, **kwargs))
    assert (imported(1), imported(1, 3), imported(x=1, offset=0)) == (-21, -31, -20)
    assert (inspect.signature(imported), imported.__doc__) == (signature, "Scales.")


IMPORT_ALONE = """
import torch, torch.distributed as dist, torch.distributed.checkpoint.state_dict as state
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.modules import module
from torch.utils._foreach_utils import _foreach_supported_types

def watched():
    return [torch.autograd._engine_run_backward, state._gather_state_dict, torch.export.export.__code__,
            VariableBuilder.mark_static_input, len(_foreach_supported_types),
            len(module._global_parameter_registration_hooks), len(module._global_buffer_registration_hooks)]

before = watched()
import sharded
assert watched() == before
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
sharded.ones(sharded.ChunkShardingSpec(0, [0]), 2)
assert all(new != old for new, old in zip(watched(), before))
"""


@pytest.mark.slow
def test_torch_is_patched_only_once_something_can_be_split():
    result = python("-c", IMPORT_ALONE)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_users_module_that_has_a_packages_name_still_imports(tmp_path):
    (tmp_path / "peft.py").write_text("VALUE = 3")
    result = python("-c", "import sharded, peft; print(peft.VALUE)", PYTHONPATH=str(tmp_path))
    assert result.stdout == "3\n", result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["torch", "others", "dynamo", "details"])
def test_a_release_that_has_renamed_our_targets(scenario, tmp_path):
    result = python("-m", "tests.integrations.renamed", scenario, tmp_path)
    assert result.returncode == 0 and result.stdout.endswith("all is as expected\n"), result.stderr
