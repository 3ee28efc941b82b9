"""Users' files as text, and tables as Arrow columns with one meaning for ids, numbers and times.
It imports only the engine's limits and errors.
"""
