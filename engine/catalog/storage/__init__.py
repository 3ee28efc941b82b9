"""Catalog versions in memory and on disk, and how a new one replaces the last.
Within `catalog`, it may import `build` and everything below it.
"""
