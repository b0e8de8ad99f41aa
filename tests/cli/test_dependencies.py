import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
EXTRAS = {"distributed", "umap"}
PART_OF = {"pydantic_core": "pydantic"}


def imported():
    """Also inside functions, where no run of a command may reach. Rivals run in their own environments."""
    for package in ROOT.glob("[a-z]*/py.typed"):
        for path in package.parent.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())) if path.parent.name != "rivals" else ():
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    yield node.module.partition(".")[0]


def test_the_declared_dependencies_are_those_that_are_imported():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    modules, owners = (
        set(imported()) - sys.stdlib_module_names - EXTRAS - {"wardmesh"},
        packages_distributions(),
    )
    used = {canonicalize_name(owners[PART_OF.get(module, module)][0]) for module in modules}
    assert used == {canonicalize_name(Requirement(each).name) for each in declared}
