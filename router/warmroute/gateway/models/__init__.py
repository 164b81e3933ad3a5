"""The models that are served, and the names that lead to them."""
