"""The step that the engine's thread repeats: schedule, grow, pack, forward, sample, retire.
It may import `drafts`, `search` and everything below them.
"""
