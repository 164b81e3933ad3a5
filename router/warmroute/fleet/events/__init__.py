"""The sockets that bring a worker's KV events."""
