"""Installing and launching vLLM, and the add-on that runs inside it."""
