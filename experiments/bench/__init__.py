"""One module for each benchmark: `synthetic_ratio.py` is `wardmesh bench synthetic-ratio`.

A module has `run(bench: Bench) -> Section`, and `OWN_DATA = True` if it does not take its records from the
run options. A name that starts with an underscore is no benchmark.
"""
