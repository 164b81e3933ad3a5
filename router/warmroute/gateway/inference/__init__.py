"""A request's way to workers or an upstream, and its reply's way back."""
