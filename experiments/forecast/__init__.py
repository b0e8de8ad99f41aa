"""`wardmesh plan`: what joining is likely to gain, from public figures alone."""
