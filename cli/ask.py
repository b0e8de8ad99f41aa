"""`wardmesh ask` and `wardmesh vote-key`."""

import getpass
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wardmesh.cli.arguments import NodeDir, load_setup

app = typer.Typer()


@app.command()
def ask(
    folder: NodeDir,
    file: Annotated[Path, Argument(metavar="FILE", help="This hospital's records of the patients.")],
    send_values: Annotated[
        bool, Option("--send-values", help="Hand the records to every member, in place of pseudonyms.")
    ] = False,
    wait: Annotated[
        float, Option(min=0.1, max=3600, metavar="SECONDS", help="Then silent members are left out.")
    ] = 30.0,
) -> None:
    """Under strategy vote: write the members' average vote on each row as CSV, and who voted."""
    import numpy as np
    import pandas as pd

    from wardmesh.models.strategies.vote.ballots import REFUSALS
    from wardmesh.node import asking
    from wardmesh.node.store.intake.cases import patients_of
    from wardmesh.streams.destination import private_output
    from wardmesh.streams.errors import InputError
    from wardmesh.streams.export import prediction_columns, write_csv
    from wardmesh.streams.files import read_file

    setup = load_setup(folder)
    schema = setup.schema
    checked = read_file(
        file, schema, absent=setup.absent, purpose="predict", extra=[schema.id] if schema.id else []
    )
    records = checked.records
    patients = None if send_values else patients_of(records, schema)
    if not len(records):
        raise InputError(f"{file}: no rows, so nobody to ask about")
    if not send_values and (patients is None or (patients == "").all()):
        column = schema.patient or schema.id
        raise InputError(
            f"{file}: a question names its patients; "
            + (
                f"add the column {column!r}"
                if column
                else f"name a `patient` column in {setup.folder.schema}"
            )
        )
    answers = list(asking.ask(setup, records.values, patients, wait, getpass.getuser()))
    columns, done = prediction_columns(schema), 0
    for place, answer in enumerate(answers):
        frame = pd.DataFrame(np.hstack([answer.together, answer.alone]), columns=columns)
        frame["voters"] = [" ".join(names) for names in answer.verdict.voters(len(frame))]
        for name, ids in checked.extra.items():
            frame[name] = ids[done : done + len(frame)]
        done += len(frame)
        write_csv(frame, private_output(), header=not place)
    verdicts = [answer.verdict for answer in answers]
    left_out = {f"{name} did not answer in time" for each in verdicts for name in each.silent}
    left_out |= {f"{name} {REFUSALS[why]}" for each in verdicts for name, why in each.refusals.items()}
    for line in sorted(left_out):
        print(f"Left out: {line}", file=sys.stderr)


@app.command()
def vote_key(folder: NodeDir) -> None:
    """Make the key of the pseudonyms that `ask` sends. One member does, and hands the file to the others."""
    from wardmesh.node.setup.folder import Folder
    from wardmesh.node.store.intake.cases import SharedKey

    node = Folder.existing(folder)
    SharedKey.create(node)
    print(f"Made {node.vote_key}. Copy it into each member's folder by a private way, before records arrive.")
