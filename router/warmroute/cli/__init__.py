"""The router's commands."""
