"""Pure ASGI middleware. `BaseHTTPMiddleware` would hide a client's hang-up from the routes."""
