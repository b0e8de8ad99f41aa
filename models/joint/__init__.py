"""Joint noise: members add up their sums under masks, and each adds a share of the noise.

docs/joint.md has the protocol and the proof. Nothing here does I/O or reads a clock.
"""
