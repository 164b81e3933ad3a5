"""The simulated worker: the engine model behind vLLM's routes, errors and events."""
