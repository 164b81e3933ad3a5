"""A client's HTTP request: its context, its body and its reply."""
