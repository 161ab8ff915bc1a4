"""Simulations stored without a bus."""

import json

import msgspec

import optap
from optap.collectors.simulator.workloads.files import find_workload
from optap.collectors.simulator.workloads.simulation import Simulation
from optap.ingest.importing import store_harvests
from optap.store.manifest import create_session
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.transport.status import Status


def keep(folder, harvests):
    create_session(folder, "test")
    store_harvests(harvests, folder, SessionInfo(name="test", producers={"p": ProducerInfo(status=Status())}))
    return optap.load(folder)


def simulation(folder, source, seed=0, **settings):
    """`source` is a shipped workload's name, or the text of a file."""
    if "=" in source:
        folder.mkdir(exist_ok=True)
        (folder / "workload.toml").write_text(source)
        source = str(folder / "workload.toml")
    return Simulation(msgspec.structs.replace(find_workload(source), **settings), seed)


def simulate(folder, source, seed=0, **settings):
    return keep(folder / "session", simulation(folder, source, seed, **settings).harvests())


def inputs(*shapes, dtype="bfloat16", values=None):
    """As a session spells them. None stands for an argument that is no tensor."""
    dtypes = ["Scalar" if shape is None else dtype for shape in shapes]
    return json.dumps([shape or [] for shape in shapes]), json.dumps(dtypes), values and json.dumps(values)


def ends(rows):
    return rows["start_ns"] + rows["duration_ns"]
