"""What a privacy officer sees and decides: the guarantee, approvals, the report, and forgetting."""
