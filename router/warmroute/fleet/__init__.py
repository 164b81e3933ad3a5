"""Finding, verifying, watching and talking to the workers and upstreams of a model."""
