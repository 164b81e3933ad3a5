"""Trace replay: the production scheduler and its rivals, on a simulated fleet or a live one."""
