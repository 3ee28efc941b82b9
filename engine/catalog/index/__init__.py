"""What a search reads of a catalog: the trie, aliases, bitmaps and bounds on boosts.
Within `catalog`, it may import `entries`.
"""
