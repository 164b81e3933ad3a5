"""Runs Jinja chat templates safely and quickly, and finds out at load what each one needs of its messages."""
