"""optap, but it kills itself in the next commit with ops once a file exists: just before or after the manifest."""

import os
import signal
import sys
from pathlib import Path

from optap.cli.main import main
from optap.store import writer

trigger, write_manifest = Path(sys.argv.pop(1)), writer.write_manifest
last_rows = None


def write_or_die(directory, manifest):
    global last_rows
    rows = sum(part.rows for part in manifest.parts.get("ops", []))
    if trigger.exists() and rows != last_rows:
        if trigger.read_text() == "after":
            write_manifest(directory, manifest)
        trigger.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    last_rows = rows
    write_manifest(directory, manifest)


writer.write_manifest = write_or_die
main()
