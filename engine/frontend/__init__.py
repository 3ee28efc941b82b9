"""What a caller's thread or event loop runs: jobs, admission, thread pools and blocking calls.
It may import `inputs`, `outputs` and everything below them.
"""
