"""HTTP to a worker: its address, connections, probes and failures."""
