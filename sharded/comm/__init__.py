"""The only code that talks to other ranks. It knows plain tensors alone."""

from sharded.comm.subgroups import Line, line_of
from sharded.comm.group import Group, group_of
from sharded.comm.tracing import trace

__all__ = ["Group", "Line", "group_of", "line_of", "trace"]
