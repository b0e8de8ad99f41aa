"""docs/extending.md, run as it stands."""

import json
import re
import sys
import tomllib
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def install(source, project, folder):
    """What pip would leave, with no need of a package index."""
    (folder / "gossip.py").write_text(source)
    (about := folder / f"{project['name']}-{project['version']}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    groups = [
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
        for group, entries in project["entry-points"].items()
    ]
    (about / "entry_points.txt").write_text("".join(groups))


def test_the_page_adds_a_strategy_from_outside_in_under_fifty_lines(command, tmp_path, monkeypatch):
    strategy, *notebook = blocks("python")
    assert len(strategy.splitlines()) < 50
    install(strategy, tomllib.loads(blocks("toml")[0])["project"], tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gossip", raising=False)

    assert command(blocks("sh")[0].removeprefix("wardmesh")).code == 0
    sites = json.loads(Path("first-try/results.json").read_text())["sites"].values()
    assert sum(site["mesh"]["auroc"] - site["alone"]["auroc"] for site in sites) > 0

    names = {}
    exec("\n".join(notebook), names)
    assert names["results"].mean("mesh") > 0.7
