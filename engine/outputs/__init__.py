"""The report: from a request to its result, its stream or a DataFrame.
It may import `core` and everything below it, but not `inputs`.
"""
