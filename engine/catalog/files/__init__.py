"""Catalogs, patches and attributes from files. Every error names its line, key or row.
Of `catalog`, it may import only `entries`.
"""
