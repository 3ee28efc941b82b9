"""Named, versioned sets of legal answers: building, patching and serving them.
It may import `tokenizer`, `tables`, `kernels` and `jit`.
"""
