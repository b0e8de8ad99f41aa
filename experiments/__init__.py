"""Many nodes at once: simulate, launch, benchmarks and reports."""
