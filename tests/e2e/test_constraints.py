import tomllib
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
CUDA_ONLY_PREFIXES = ("cuda-", "nvidia-", "triton")
"""A CUDA build of torch pins these itself."""


def list_declared_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional_lines = [line for group in project["optional-dependencies"].values() for line in group]
    return [Requirement(line) for line in project["dependencies"] + optional_lines]


def list_dependencies(package_name, extra):
    """Return an installed package's direct requirements on this platform, with `extra` enabled."""
    return [
        requirement
        for requirement in map(Requirement, requires(package_name) or [])
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra})
    ]


def collect_transitive_package_names(requirements):
    pending = list(requirements)
    visited = set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name == "phisweep" or name.startswith(CUDA_ONLY_PREFIXES):
            continue
        for extra in {"", *requirement.extras}:
            if (name, extra) not in visited:
                visited.add((name, extra))
                pending += list_dependencies(name, extra)
    return {name for name, _ in visited}


def test_every_transitive_dependency_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned_names = {line.partition("==")[0] for line in lines if "==" in line}
    required_names = collect_transitive_package_names(list_declared_requirements())
    assert required_names - pinned_names - {"pip"} == set()
