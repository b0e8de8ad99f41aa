"""All of NHAMCS through the real commands, as five hospitals' exports and as the clean table.

WARDMESH_DATA=... python -m tests.streams.mapping.full_size
"""

import json
import tempfile
from pathlib import Path

import pandas as pd

from tests.node.cluster import wardmesh
from tests.postgres import Server, programs
from tests.streams.mapping.hospitals import exports
from wardmesh.experiments.bench.open_data import data_file, example
from wardmesh.streams.schema import Schema


def queried(frame, schema, mapping, folder):
    """`simulate` takes files, so this hospital's is what its node reads from PostgreSQL."""
    server, node = Server(programs()), folder / "node"
    server.start()
    try:
        database = server.new_database()
        database.load("visits", frame.assign(place=frame.index))
        options = "--schema", schema, "--mapping", mapping, "--listen", "127.0.0.1:8883"
        wardmesh("init", node, "--name", "central", "--distinct-patients", *options)
        (node / "password").write_text(server.password)
        with (node / "node.toml").open("a") as settings:
            settings.write(f'[sql]\nurl = "{database.url}"\npassword_file = "password"\n')
            settings.write('query = "SELECT * FROM visits ORDER BY place"\n')
        (folder / "central.csv").write_text(wardmesh("sql", "check", node, "--print").stdout)
    finally:
        server.remove()
    return folder / "central.csv"


def simulated(schema, out, *options):
    wardmesh("simulate", "--schema", schema, *options, "--backfill", "--batches", 4, "--out", out)
    predictions = {path.name: path.read_bytes() for path in (out / "predictions").iterdir()}
    return json.loads((out / "results.json").read_text())["sites"], predictions


def compare(folder):
    agreed = Schema.load(example("nhamcs-admitted")).model_copy(update={"id": "visit"})
    (schema := folder / "schema.toml").write_text(agreed.to_toml())
    visits = pd.read_parquet(data_file("nhamcs/ed_visits.parquet"), columns=[*agreed.columns, agreed.label])
    (folder / "clean").mkdir()
    plain, mapped = [], []
    for name, (clean, theirs, mapping) in exports(
        visits.assign(visit="v" + visits.index.astype(str)), folder
    ).items():
        clean.to_parquet(path := folder / f"clean/{name}.parquet")
        plain += ["--site", path]
        if isinstance(theirs, Path):
            mapped += ["--site", theirs, "--mapping", f"{name}={mapping}"]
        else:
            mapped += ["--site", queried(theirs, schema, mapping, folder)]
    expected, found = simulated(schema, folder / "a", *plain), simulated(schema, folder / "b", *mapped)
    for name, site in found[0].items():
        aurocs = site["mesh"]["auroc"], expected[0][name]["mesh"]["auroc"]
        print(f"{name}: {site['records']:,} records, mesh AUROC {aurocs[0]:.6f}, clean {aurocs[1]:.6f}")
    assert found == expected
    print(f"On {len(visits):,} visits, every score and every prediction is the same.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch))
