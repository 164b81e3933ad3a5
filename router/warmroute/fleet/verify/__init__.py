"""The checks that a worker must pass before it gets traffic."""
