"""One request's view of a catalog: its filter, its boosts, and the walk over what is left.
It may import all the rest of `catalog`.
"""
