"""How well the models do on this hospital's patients, and what its records look like."""
