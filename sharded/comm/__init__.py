"""The only code that talks to other ranks. It knows plain tensors alone."""

from sharded.comm.calls import joint_call
from sharded.comm.group import Group, group_of
from sharded.comm.subgroups import Subgroup, subgroup_of
from sharded.comm.tracing import trace

__all__ = ["Group", "Subgroup", "group_of", "joint_call", "subgroup_of", "trace"]
