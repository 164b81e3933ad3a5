"""Who may call, and how much they may use: keys, quotas, budgets and the usage ledger."""
