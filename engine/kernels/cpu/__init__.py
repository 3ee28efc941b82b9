"""The kernels for a CPU, in numba, and the executor that runs a forward pass in one call.
It may import the kernel interface, the reference and `jit`.
"""
