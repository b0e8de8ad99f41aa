"""Coverage-guided fuzzing, after `pip install atheris`: python -m tests.fuzz.run TARGET [libFuzzer options]

TARGET is codec, message, card or broker. Try -max_total_time=60.
"""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["wardmesh"]):
    from tests.fuzz import targets

logging.disable()
target = getattr(targets, sys.argv[1])
with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(targets.seeds()[target]):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], target)
    atheris.Fuzz()
