"""Beam search, of which greedy search and sampling are cases.
It may import the modules of `search`, but not `rank`.
"""
