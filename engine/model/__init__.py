"""From a checkpoint to hidden states and logits: loading, checks and a runner for each family.
It may import `tokenizer`, `kernels` and `jit`.
"""
