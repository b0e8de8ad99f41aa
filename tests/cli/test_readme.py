import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd

from tests.node.cluster import Node, until
from wardmesh.experiments.daemons import free_addresses
from wardmesh.models.metrics import auroc

ROOT = Path(__file__).parents[2]


def test_two_nodes_by_hand_as_the_readme_says(tmp_path):
    section = (ROOT / "README.md").read_text().partition("## Two nodes by hand")[2]
    setting_up, using = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[:2]
    addresses = iter(free_addresses(2))
    setting_up = re.sub(r"127\.0\.0\.1:\d+", lambda _: next(addresses), setting_up)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"cwd": tmp_path, "env": environment}
    with subprocess.Popen(["bash", "-ec", setting_up + "wait"], start_new_session=True, **options) as shell:
        try:
            north = Node(tmp_path / "demo" / "north", None)
            until(lambda: (tmp_path / "demo" / "south.log").exists() or shell.poll())
            until(lambda: north.status().records_learned > 10_000 and north.peer("south").weight, 200)
            printed = subprocess.check_output(["bash", "-ec", using], text=True, **options)
        finally:
            os.killpg(shell.pid, signal.SIGTERM)
    assert "ε = 3" in printed
    assert len(pd.read_csv(io.StringIO(printed[printed.index("age,") : printed.rindex("http://")]))) == 5
    risks, latest = (pd.read_csv(tmp_path / "demo" / name) for name in ("risks.csv", "latest.csv"))
    assert list(risks) == ["p_0", "p_1", "alone_p_0", "alone_p_1"]
    assert auroc(latest.outcome_hospitalization.to_numpy() == 1, risks.p_1.to_numpy()) > 0.75
    assert not risks.p_1.equals(risks.alone_p_1)


def test_every_link_in_the_manual_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
