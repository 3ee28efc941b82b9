"""Who holds the key-value cache's slots: each request's token tree, and the cached prefixes.
It may import `state` and everything below it.
"""
