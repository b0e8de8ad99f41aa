"""How one hospital spells the schema: its names, units, codes and conventions."""
