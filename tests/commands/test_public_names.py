"""What programs may rely on. A release adds lines to public_names.txt, and takes none away."""

import dataclasses
import inspect
from pathlib import Path

import click

import optap
from optap.charts.plots import Plots
from optap.cli.main import optap as commands
from optap.records import FRAMES

PINNED = Path(__file__).with_name("public_names.txt")


def of_commands():
    context = click.Context(commands)
    for name in commands.list_commands(context):
        yield f"optap {name}"
        for option in commands.get_command(context, name).params:
            for spelling in option.opts if isinstance(option, click.Option) else ():
                yield f"optap {name} {spelling}"
                yield from (f"optap {name} {spelling} {choice}" for choice in getattr(option.type, "choices", ()))


def of_python(name, value):
    yield name
    if inspect.isfunction(value):
        yield from (f"{name}({each})" for each in inspect.signature(value).parameters if each != "self")
    elif inspect.isclass(value):
        fields = {field.name: None for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else {}
        for member, inner in {**vars(value), **fields}.items():
            yield from () if member.startswith("_") else of_python(f"{name}.{member}", inner)


def public_names():
    python = {f"optap.{name}": getattr(optap, name) for name in optap.__all__} | {"Session.plot": Plots}
    columns = (f"{frame.name}[{column.name}]" for frame in FRAMES.values() for column in frame.full_schema)
    return {*of_commands(), *(line for item in python.items() for line in of_python(*item)), *columns}


def test_no_public_name_has_gone():
    assert set(PINNED.read_text().splitlines()) - public_names() == set()


def test_no_name_became_public_by_accident():
    assert public_names() - set(PINNED.read_text().splitlines()) == set(), f"if these are meant, add them to {PINNED}"
