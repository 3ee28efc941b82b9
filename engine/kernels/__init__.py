"""The operations of a forward pass and of selection: one interface, a reference, CPU and CUDA.
It may import `jit`.
"""
