"""A simulated vLLM: a model of its engine, and an HTTP server around that."""
