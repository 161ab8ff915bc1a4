"""optap devices"""

from __future__ import annotations

from pathlib import Path

import click

from optap.cli.options import table_options
from optap.sinks.files.output import check_output
from optap.sinks.terminal.messages import say
from optap.util.text import valid


@click.command()
@click.argument("name", required=False)
@table_options
def devices(name: str | None, format: str, output: Path | None) -> None:
    """List the device catalog, or show one device's identity, figures and their sources.

    NAME is a catalog name, an Ascend SoC, a compute capability or an AMD target.

    \b
    optap devices
    optap devices Ascend910B3
    optap devices gfx90a:sramecc+:xnack+ --format json
    """
    from optap.hardware.catalog import own_catalog
    from optap.hardware.listing import describe_device, list_devices, similar_name
    from optap.sinks.results import emit

    check_output(output, own_catalog())
    if name is None:
        emit(list_devices(for_people=format == "table"), format, output)
        return
    emit(describe_device(name := valid(name), for_people=format == "table"), format, output)
    if close := similar_name(name):
        say(f"the catalog has no {name!r}: did you mean {close}?")
