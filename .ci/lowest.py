"""Prints pip constraints that hold each of pyproject.toml's requirements at the lowest version that it allows."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if found := re.match(r"([\w.-]+)(?:\[.*\])?[>=]=([\w.]+)", requirement):
            print(f"{found[1]}=={found[2]}")
        elif not requirement.startswith(f"{project['name']}["):
            sys.exit(f"pyproject.toml gives {requirement} no lowest version")
