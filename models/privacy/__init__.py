"""The privacy mechanism: the budget, who may take part in a release, and the noise."""
