"""The commands that start workers or simulate them."""
