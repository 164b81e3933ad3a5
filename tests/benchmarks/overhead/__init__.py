"""The router's own cost, beside its peers. Run it with `make bench`."""
