"""Print a pip constraint that holds each library to the lowest version in pyproject.toml."""

import tomllib
from pathlib import Path

import click
from packaging.requirements import Requirement

PYPROJECT = Path(__file__).parent.parent / "pyproject.toml"


@click.command(help=__doc__)
@click.argument("extras")
def main(extras):
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    optional = [line for x in extras.split(",") for line in project["optional-dependencies"][x]]
    for requirement in map(Requirement, project["dependencies"] + optional):
        floors = [each.version for each in requirement.specifier if each.operator == ">="]
        if not floors:
            raise click.ClickException(f"give {requirement.name} a lowest version, with >=")
        click.echo(f"{requirement.name}=={floors[0]}")


if __name__ == "__main__":
    main()
