"""What all searches share: the table of logit rows, and the selection that runs on it.
It may import `processors`, `cache` and everything below them.
"""
