"""The one wrapper around numba, with the records and containers that compiled code works on.
It imports only `arrays`.
"""
