"""Prints the lowest supported version of each dependency, as a requirements file for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for requirement in project["dependencies"]:
        print("==".join(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()))
