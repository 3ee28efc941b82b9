"""What a caller's thread or event loop runs: jobs, admission, threads and blocking calls.
It may import `inputs`, `outputs` and everything below them.
"""
