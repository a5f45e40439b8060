"""Triton kernels, each with one order for its sums.

Triton compiles a kernel anew for an integer that is 1 or a multiple of 16, and for a pointer that
is not aligned, and may then sum in another order. So whatever varies with the batch is listed in
`do_not_specialize`, and every tensor starts at a multiple of 16 bytes.
"""

NUMERICS_VERSION = 3
"""Raise it with any change that can change a bit of a result."""
