"""How long an op's kernels take on a device."""
