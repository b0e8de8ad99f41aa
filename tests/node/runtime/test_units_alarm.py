from tests.node.cluster import until
from tests.node.scoring.test_units import ADULTS, COLUMNS, SCHEMA, patients
from tests.node.web.ward import client
from wardmesh.streams.schema import Number


def test_a_running_node_names_a_column_that_differs_from_its_peers_and_from_its_past(cluster):
    gradient = Number(range=(0, 300), unit="mm Hg", bins=(10, 20, 30, 40, 50, 70, 100))
    schema = SCHEMA.model_copy(update={"columns": COLUMNS | {"gradient": gradient}})
    ours, theirs = cluster.run("ours", "theirs", strategy="replay", schema=schema)

    def alarms(node):
        return [alarm.message for alarm in node.status().alarms if alarm.kind == "units"]

    theirs.drop(patients(ADULTS, count=6000))
    ours.drop(patients(ADULTS | {"gradient": 5.3}, 6000))
    [message] = until(lambda: alarms(ours))
    assert message.startswith("column 'gradient': its latest values lie far below the peers'")
    with client(ours) as dashboard:
        assert message in [alarm["message"] for alarm in dashboard.get("/v1/status").json()["alarms"]]
    until(lambda: theirs.count("learned") == 6000)
    assert not alarms(theirs)
    theirs.drop(patients(ADULTS | {"weight": 121}, 7000))
    assert (
        "'weight': its latest values lie far above this hospital's earlier"
        in until(lambda: alarms(theirs))[0]
    )
