"""The model servers that a worker can be. Only this folder knows their routes, fields and metrics."""
