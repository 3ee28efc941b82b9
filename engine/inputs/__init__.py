"""The intake: from a prompt and parameters to a request that is known to fit.
It may import `core` and everything below it, but not `outputs`.
"""
