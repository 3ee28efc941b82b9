"""Exact ranking of a catalog, by branch and bound.
It may import the modules of `search`, but not `beam`.
"""
