"""Writing prepared files: all of them or none, and never over anything."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from wardmesh.streams.errors import InputError


@contextmanager
def new_files(out: Path, names: Iterable[str]) -> Iterator[Path]:
    """A folder to fill. What it holds moves into `out` once the block has ended well."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; give a folder for --out")
    for name in names:
        if (out / name).exists():
            raise InputError(f"{out / name} already exists; remove it, or give another folder for --out")
    created = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=out))
    try:
        yield staging
        for path in list(staging.iterdir()):
            path.rename(out / path.name)
    finally:
        shutil.rmtree(staging)
        if created and not any(out.iterdir()):
            out.rmdir()
