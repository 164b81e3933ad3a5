"""The conversation cache: a turn is decoded, parsed and rendered only where it is new."""
