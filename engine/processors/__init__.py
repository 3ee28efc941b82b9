"""Logits processors: the protocol, the built-ins and plugins.
It may import `catalog`, `model` and everything below them.
"""
