"""The rules of the source tree that the import contract can't express."""

import ast
from pathlib import Path

import pytest
import torch

import sharded
from sharded import ops
from sharded.dispatch import registry

PACKAGE = Path(sharded.__file__).parent
STATE_FIELDS = {"_local", "_form", "_aliases", "_residual", "_has_base"}


def modules_where(matches):
    return {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(map(matches, ast.walk(ast.parse(path.read_text()))))
    }


def test_one_module_touches_the_state_of_a_tensor():
    def names_a_field(node):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return node.value.partition(".")[0] in STATE_FIELDS
        return isinstance(node, ast.Attribute) and node.attr in STATE_FIELDS

    assert modules_where(names_a_field) == {"tensor/state.py", "tensor/traced.py"}


def test_one_module_adds_members_to_sharded_tensor():
    def adds_a_member(node):
        if isinstance(node, ast.Call):
            return ast.unparse(node).startswith("setattr(ShardedTensor")
        is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        return is_assigned and ast.unparse(node.value) == "ShardedTensor"

    assert modules_where(adds_a_member) == {"install.py"}


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_only_models_imports(library):
    def imports_it(node):
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        return is_import and ast.unparse(node).split()[1].partition(".")[0] == library

    assert {path.partition("/")[0] for path in modules_where(imports_it)} == {"models"}


def test_the_package_uses_no_mocks():
    def imports_them(node):
        return isinstance(node, ast.Import | ast.ImportFrom) and "unittest" in ast.unparse(node)

    assert modules_where(imports_them) == set()


def test_only_the_table_leads_to_a_patch():
    def imports_the_means(node):
        return isinstance(node, ast.ImportFrom) and "wrapping" in ast.unparse(node)

    assert modules_where(imports_the_means) == {"integrations/applying.py", "integrations/rows.py"}


def test_every_file_of_ops_is_imported():
    assert sorted(ops.__all__) == sorted(path.stem for path in (PACKAGE / "ops").glob("[!_]*.py"))


@pytest.mark.slow
def test_an_op_cannot_be_registered_twice():
    before = registry.HANDLERS[torch.add]
    with pytest.raises(ValueError, match="registered twice"):
        registry.handler("torch.add")(lambda *args: None)
    assert registry.HANDLERS[torch.add] is before
