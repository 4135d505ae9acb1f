"""Gloo dressed as NCCL, so that ranks without GPUs take the library's NCCL path, and meet NCCL's refusals.

The CPU plays the rank's GPU. Within `on_meta`, the meta device does, and nothing moves. This imitates NCCL's rules; it
is no evidence of how NCCL itself behaves.
"""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from sharded import compat
from sharded.comm.transports import c10d

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


class Refused(AssertionError):
    """Not a RuntimeError, so that neither the library nor a test that expects one can take it for its own."""


def _require(condition, message):
    if not condition:
        raise Refused(f"NCCL would refuse this: {message}")


def _exchange(outgoing, sizes, group):
    """Sends `outgoing[r]`, which is flat, to rank r. Returns a row from each rank."""
    sent = torch.cat(outgoing)
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [len(each) for each in outgoing], group=group)
    return received.split(sizes)


class StrictNccl:
    """Stands in for `torch.distributed` in the library's back end. It offers no other collective."""

    device = torch.device("cpu")
    get_rank, get_world_size = staticmethod(dist.get_rank), staticmethod(dist.get_world_size)
    get_process_group_ranks = staticmethod(dist.get_process_group_ranks)

    def get_backend_config(self, group):
        return "cpu:nccl,meta:nccl"

    def _admit(self, name, group, tensors, sent=None, expected=None):
        """Checks the buffers, and that each rank sends what this one expects. Returns whether there is data to move."""
        for tensor in tensors:
            _require(tensor.device == self.device, f"{name} on {tensor.device}, but this rank has {self.device}")
            _require(tensor.is_contiguous(), f"{name} on a buffer that is not contiguous")
            _require(tensor.dtype in DTYPES and tensor.dtype is tensors[0].dtype, f"{name} on {tensor.dtype}")
        size, kind = dist.get_world_size(group), [sum(name.encode()), DTYPES.index(tensors[0].dtype)]
        sent, expected = (each or [tensors[0].numel()] * size for each in (sent, expected))
        headers = _exchange([torch.tensor([*kind, count], device="cpu") for count in sent], [3] * size, group)
        for peer, (header, count) in enumerate(zip(headers, expected, strict=True)):
            _require(header.tolist()[:2] == kind, f"{name}, while rank {peer} runs another collective or dtype")
            _require(header[2] == count, f"{name} with unequal counts: {count} here, {header[2]} on rank {peer}")
        return self.device.type != "meta"

    def _check_slot(self, name, piece, whole, group):
        size, rank = dist.get_world_size(group), dist.get_rank(group)
        _require(whole.numel() == size * piece.numel(), f"{name} with unequal counts in its two buffers")
        offset = piece.data_ptr() - whole.data_ptr()
        if not whole.is_meta and -piece.nbytes < offset < whole.nbytes:
            _require(offset == rank * piece.nbytes, f"{name} in place, but not in this rank's slot")

    def all_reduce(self, tensor, group):
        if self._admit("all_reduce", group, [tensor]):
            dist.all_reduce(tensor, group=group)

    def broadcast(self, tensor, group, group_src):
        if self._admit(f"broadcast from {group_src}", group, [tensor]):
            dist.broadcast(tensor, group=group, group_src=group_src)

    def all_gather_single(self, whole, piece, group):
        self._check_slot("all_gather", piece, whole, group)
        if self._admit("all_gather", group, [piece, whole]):
            size = dist.get_world_size(group)
            whole.view(-1).copy_(torch.cat(_exchange([piece.view(-1)] * size, [piece.numel()] * size, group)))

    def reduce_scatter_single(self, piece, whole, group):
        self._check_slot("reduce_scatter", piece, whole, group)
        if self._admit("reduce_scatter", group, [piece, whole]):
            size = dist.get_world_size(group)
            first, *rest = _exchange(list(whole.view(size, -1)), [piece.numel()] * size, group)
            piece.view(-1).copy_(sum(rest, first))  # rounding at every hop, as NCCL's ring does

    def all_to_all_single(self, output, input, output_sizes=None, input_sizes=None, *, group):
        size = dist.get_world_size(group)
        expected, sent = output_sizes or [len(output) // size] * size, input_sizes or [len(input) // size] * size
        _require((sum(expected), sum(sent)) == (len(output), len(input)), "all_to_all with sizes that don't add up")
        if self._admit("all_to_all", group, [input, output], sent, expected):
            dist.all_to_all_single(output, input, expected, sent, group=group)


nccl = StrictNccl()


def install():
    """Call this on each rank before it uses the library."""
    c10d.dist = nccl
    compat.all_gather_single, compat.reduce_scatter_single = nccl.all_gather_single, nccl.reduce_scatter_single


@contextmanager
def on_meta():
    """CPU tensors are then on another device, so a message from the host is refused too."""
    meta = torch.device("meta")
    with mock.patch.object(nccl, "device", meta), mock.patch.object(c10d.C10dTransport, "device", meta):
        yield
