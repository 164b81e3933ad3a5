"""Reshapes a request's messages into the form that a model's template accepts."""
