import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd

from tests.node.cluster import Node, until
from wardmesh.experiments.launch.daemons import free_addresses
from wardmesh.models.metrics import auroc

ROOT = Path(__file__).parents[2]


def test_the_tutorial_as_it_stands(tmp_path):
    addresses = iter(free_addresses(2))
    page = re.sub(r"127\.0\.0\.1:\d+", lambda _: next(addresses), (ROOT / "docs/tutorial.md").read_text())
    preparing, trying, setting_up, *using = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"cwd": tmp_path, "env": environment}
    subprocess.run(["bash", "-ec", preparing + trying], check=True, **options)
    sites = json.loads((tmp_path / "first" / "results.json").read_text())["sites"].values()
    assert [site["mesh"]["auroc"] > 0.7 for site in sites] == [True, True]

    with subprocess.Popen(["bash", "-ec", setting_up + "wait"], start_new_session=True, **options) as shell:
        try:
            north = Node(tmp_path / "north", None)
            until(lambda: (tmp_path / "south.log").exists() or shell.poll())
            until(lambda: north.status().records_learned > 10_000 and north.peer("south").weight, 200)
            printed = subprocess.check_output(["bash", "-ec", "".join(using)], text=True, **options)
        finally:
            os.killpg(shell.pid, signal.SIGTERM)
    assert "ε = 3" in printed and "mesh against triage_acuity" in printed
    assert len(pd.read_csv(tmp_path / "synthetic.csv")) == 5
    risks, latest = (pd.read_csv(tmp_path / name) for name in ("risks.csv", "demo/latest.csv"))
    assert list(risks) == ["p_0", "p_1", "alone_p_0", "alone_p_1", "stay_id"]
    assert risks.stay_id.equals(latest.stay_id)
    assert auroc(latest.outcome_hospitalization.to_numpy() == 1, risks.p_1.to_numpy()) > 0.75
    assert not risks.p_1.equals(risks.alone_p_1)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"
