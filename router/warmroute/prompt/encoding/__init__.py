"""Turns a prompt's text into ids, reusing earlier work. Start with encoder.py."""
