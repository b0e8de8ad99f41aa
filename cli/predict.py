"""`wardmesh predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from wardmesh.cli.arguments import NodeDir

app = typer.Typer()


@app.command()
def predict(
    folder: NodeDir, file: Annotated[Path, typer.Argument(help="Records, with or without labels.")]
) -> None:
    """Write each row's probabilities as CSV, from the mesh model and then alone. The daemon need not run."""
    import numpy as np
    import pandas as pd

    from wardmesh.node import versions
    from wardmesh.node.folder import Setup
    from wardmesh.streams.export import write_csv
    from wardmesh.streams.files import read_chunks

    setup = Setup.load(folder)
    with setup.folder.open() as database:
        version = versions.load(database)
    schema, model = version.schema, version.model
    names = [f"{prefix}p_{name}" for prefix in ("", "alone_") for name in schema.classes]
    chunks = read_chunks(file, schema, absent=setup.config.intake.absent, purpose="predict")
    for place, chunk in enumerate(chunks):
        values = chunk.records.values
        answers = np.hstack([model.mesh.predict(values), model.alone.predict(values)])
        write_csv(pd.DataFrame(answers, columns=names), sys.stdout.buffer, header=not place)
