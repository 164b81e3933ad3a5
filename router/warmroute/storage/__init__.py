"""The SQL database of tenants, keys and usage. Only `rows` may be imported without --database."""
