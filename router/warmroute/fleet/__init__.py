"""Talking to workers and to other replicas."""
