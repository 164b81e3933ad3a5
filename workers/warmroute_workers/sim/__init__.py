"""A simulated vLLM: the engine model and its HTTP face."""
