"""Link wardmesh's runtime dependencies, and nothing else, from this environment into the given folder."""

import sys
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

target, waiting, seen = Path(sys.argv[1]), [("wardmesh", "")], set()
sys.path.insert(0, str(target))  # what the wheel there declares counts, and not the editable install
while waiting:
    name, extra = waiting.pop()
    for needed in map(Requirement, distribution(name).requires or ()):
        if not needed.marker or needed.marker.evaluate({"extra": extra}):
            found = {(needed.name, each) for each in ("", *needed.extras)} - seen
            seen |= found
            waiting += found

packages = [distribution(name) for name, _ in seen]
tops = {package.locate_file(file.parts[0]) for package in packages for file in package.files}
for top in tops:
    if top.name not in ("..", "__pycache__"):
        (target / top.name).symlink_to(top)
