"""Entries as callers give them, and as columns with their ids and attributes.
It imports nothing else of `catalog`.
"""
