"""HTTP itself: connections, request bodies, streams and their limits."""
