"""How well a search finds the expected entries: `evaluate`, and the core of `hornbeam eval`.
It may import everything else in the engine.
"""
