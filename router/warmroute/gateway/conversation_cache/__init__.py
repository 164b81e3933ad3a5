"""The conversation cache: only what is new in a turn is decoded, parsed and rendered. See lookup.py."""
