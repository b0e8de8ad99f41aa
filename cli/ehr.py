"""`fhir`: the node's key for a FHIR server, and predictions as resources."""

import json
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

from wardmesh.cli.arguments import ModelNumber, NodeDir, load_setup, subcommands
from wardmesh.streams.errors import InputError

app = Typer()
commands = subcommands(app, "fhir", "Work with a FHIR server and its resources.")


@commands.command()
def key(folder: NodeDir) -> None:
    """Print the public key for the server's administrator to register. The key is made if there is none."""
    from wardmesh.protocol.identity.keys import write_private
    from wardmesh.streams.ehr.fhir.smart import ClientKey, new_key
    from wardmesh.streams.ehr.settings import FhirSettings

    setup = load_setup(folder)
    # The server gives the client id only once it has the key.
    settings = setup.config.fhir or FhirSettings(url="https://localhost")
    if not (path := setup.folder.path / settings.key_file).exists():
        write_private(path, new_key())
    print(json.dumps(ClientKey(settings, setup.folder.path).jwks, indent=1))


@commands.command()
def predict(
    folder: NodeDir,
    source: Annotated[Path, Argument(metavar="SOURCE", help="A file or a folder of FHIR or HL7.")],
    model: ModelNumber = None,
) -> None:
    """Write a RiskAssessment for each visit, as NDJSON. The daemon need not run."""
    import numpy as np

    from wardmesh.node.store.learning import versions
    from wardmesh.streams.destination import private_output
    from wardmesh.streams.ehr.fhir.assessment import risk_assessment
    from wardmesh.streams.ehr.folders import Export
    from wardmesh.streams.records import translate

    setup, now = load_setup(folder), time.time()
    if not source.exists():
        raise InputError(f"{source}: no such file or folder; check the path")
    with setup.folder.open() as database:
        version = versions.load(database, model)
    export = Export(source, setup.schema, setup.absent, "predict")
    values = np.concatenate([chunk.records.values for chunk in export.chunks()])
    chances, out = (
        version.model.mesh.predict(translate(values, setup.schema, version.schema)),
        private_output(),
    )
    for visit, each in zip(export.visits, chances.tolist(), strict=True):
        names = visit.references(export.plan)
        out.write(
            json.dumps(risk_assessment(*names, visit.row, each, version.schema, version.number, now)).encode()
        )
        out.write(b"\n")
