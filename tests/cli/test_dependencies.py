import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
EXTRAS = {"onnx", "opacus", "distributed", "umap"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PART_OF = {"pydantic_core": "pydantic"}


def imported():
    """Imports inside functions count too. Competitors run in their own environments."""
    for package in ROOT.glob("[a-z]*/py.typed"):
        for path in package.parent.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())) if path.parent.name != "competitors" else ():
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    yield node.module.partition(".")[0]


def test_the_declared_dependencies_are_those_that_are_imported():
    declared = PROJECT["dependencies"]
    modules, owners = (
        set(imported()) - sys.stdlib_module_names - EXTRAS - {"wardmesh"},
        packages_distributions(),
    )
    used = {canonicalize_name(owners[PART_OF.get(module, module)][0]) for module in modules}
    assert used == {canonicalize_name(Requirement(each).name) for each in declared}


def test_each_dependency_has_a_lower_bound_and_admits_its_pin():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())
    pins = {canonicalize_name(name): version for name, version in pins.items()}
    for needed in map(Requirement, PROJECT["dependencies"]):
        assert ">=" in {each.operator for each in needed.specifier}, needed
        assert pins[canonicalize_name(needed.name)] in needed.specifier, needed


def test_no_typer_is_admitted_that_a_newer_click_can_break():
    """Under click 8.5, typer 0.16 passes None for a missing argument. From 0.26 it has its own click."""
    [typer] = (each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "typer")
    assert list(typer.specifier.filter(["0.16.0", "0.25.1"])) == []
