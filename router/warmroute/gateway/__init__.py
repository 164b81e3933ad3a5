"""The HTTP server and the life of one request."""
