"""Local kernels on plain tensors: native where possible, and plain torch elsewhere."""
