"""What can be recorded on this machine: the compiler, each runtime, and other packages' plugins."""

from __future__ import annotations

from optap import plugins
from optap.collectors.hijack import taps
from optap.collectors.hijack.tap import Diagnosis
from optap.collectors.probe.compiler import BuildError, build_core
from optap.plugins import discovery


def diagnose_machine() -> dict[str, Diagnosis]:
    try:
        cache = build_core().parent
        findings = {"Compiler": Diagnosis(True, True, f"probes are built on first use and kept in {cache}")}
    except BuildError as error:
        findings = {"Compiler": Diagnosis(False, False, str(error))}
    findings |= {tap.name: tap.diagnose() for tap in taps.all_taps()}
    for title, entry in discovery.of_other_packages().items():
        try:
            entry.load()
            findings[title] = Diagnosis(True, None, f"{entry.value} can be imported, and is in use")
        except plugins.FAILURES as error:
            findings[title] = Diagnosis(True, False, f"{entry.value} cannot be imported: {plugins.blame(error)}")
    return findings
