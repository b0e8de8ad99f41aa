"""A node's database: waiting records, the strategy's state, the ledger and what goes out."""
