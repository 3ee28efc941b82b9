"""Speculation: tokens that are computed before the search has chosen them.
It may import `search` and everything below it.
"""
