"""The JSON of requests and responses, and its translation to and from the engine's types."""
