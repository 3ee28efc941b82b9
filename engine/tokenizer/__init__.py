"""Between text and tokens: prompts, chats, spelling, and where an output starts.
It imports only the engine's parameters, limits and errors.
"""
