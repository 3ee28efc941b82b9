"""One request's view of a catalog: its filter, its boosts, and the walk over what is left.
Within `catalog`, it may import `store` and everything below it.
"""
