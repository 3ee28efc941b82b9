"""The kernels for a GPU, in Triton.
It may import the kernel interface and the reference.

No launch depends on a value that only the host knows, so passes can be captured. A kernel's
constants come from the model, never from the batch, and the sizes that vary are not specialised
on: all compiling is done at load. Offsets that can pass 2 ** 31 are int64.
"""
