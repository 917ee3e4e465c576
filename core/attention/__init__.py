"""The memory read: token layout, RoPE and attention kernels."""
