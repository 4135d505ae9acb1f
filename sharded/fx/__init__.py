"""The sequence-parallel graph pass. Importing this defines `torch.ops.sharded`."""

from sharded.fx.passes import Pattern1Rewriter, Pattern2Rewriter, Pattern3Rewriter, SequenceParallelPass

__all__ = ["Pattern1Rewriter", "Pattern2Rewriter", "Pattern3Rewriter", "SequenceParallelPass"]
