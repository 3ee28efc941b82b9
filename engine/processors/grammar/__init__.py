"""Regexes, JSON schemas and Lark grammars, enforced through llguidance.
It may import the processor protocol and everything below `processors`.
"""
