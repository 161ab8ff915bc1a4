"""Stored + dropped = produced, whatever goes wrong."""

import re
import resource
import shlex
import signal
from pathlib import Path

import psutil
import pytest

import optap
from commands.running import running, wait_for_ops
from support import (
    OPTAP,
    assert_one_clear_line,
    cli,
    execute,
    in_a_mount_namespace,
    need_program,
    profile,
    python_script,
    wait_until,
)
from transport.brokers import Mosquitto, free_port

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_metrics")]


def assert_accounted_for(session, produced, stderr):
    session = optap.load(session)
    assert session.ops["id"].is_unique
    assert len(session.ops) + session.integrity.dropped == produced
    printed = re.search(r"([\d,]+) records? dropped", stderr)
    assert (int(printed[1].replace(",", "")) if printed else 0) == session.integrity.dropped
    assert "Traceback" not in stderr
    return session.integrity.dropped


def recorder_of(run):
    return psutil.Process(run.pid).children()[0]


def test_a_tiny_ring_drops_and_counts(tmp_path, emit):
    done = profile(tmp_path, [emit, "ops=200000"], env={"OPTAP_RING_BYTES": 4096, "OPTAP_RING_WAIT_MS": 20})
    assert assert_accounted_for(done.session.path, 200_000, done.stderr) > 0


def test_a_burst_larger_than_the_ring_waits_and_loses_nothing(tmp_path, emit):
    done = profile(tmp_path, [emit, "ops=600000"], env={"OPTAP_RING_WAIT_MS": 60_000})
    assert assert_accounted_for(done.session.path, 600_000, done.stderr) == 0


def test_a_stalled_optap_does_not_stall_the_program(tmp_path, emit):
    steps = ["ops=10", "wait", "ops=1000000", "wait"]
    with running("-o", tmp_path, emit, *steps, env={"OPTAP_RING_WAIT_MS": 50}) as run:
        run.expect("waiting")
        recorder_of(run).suspend()
        run.proceed()
        run.expect("waiting")
        recorder_of(run).resume()
        _, stderr = run.finish()
    assert assert_accounted_for(tmp_path, 1_000_010, stderr) > 0


@pytest.mark.parametrize("victim", ["the command", "the recorder"])
def test_when_optap_is_killed_the_probe_stands_down_and_the_session_opens(tmp_path, emit, victim):
    with running("-o", tmp_path, emit, "ops=1000", "wait", "standdown") as run:
        run.expect("waiting")
        wait_for_ops(tmp_path, 1000)
        rings = psutil.Process(run.pid).children()[-1].environ()["OPTAP_RINGS"]
        (run if victim == "the command" else recorder_of(run)).kill()
        if victim == "the command":
            wait_until(lambda: not Path(rings).exists(), "recording to end")
        stdout, stderr = run.finish()
    assert stdout == "stood down\n"
    assert victim == "the command" or (run.returncode == 0 and "killed by signal 9" in stderr)
    session = optap.load(tmp_path)
    assert (len(session.ops), session.integrity.finished) == (1000, False)
    assert "unfinished" in cli("report", tmp_path).stderr
    assert execute([emit, "standdown"], env={"OPTAP_RINGS": rings}).stdout == "stood down\n"
    profile(tmp_path / "next", ["true"])
    assert not Path(rings).parent.exists()


@pytest.mark.lowest
def test_a_session_loaded_mid_run_only_grows(tmp_path, emit):
    seen = []
    with running("-o", tmp_path, emit, *["ops=5000", "wait"] * 3) as run:
        for burst in (1, 2, 3):
            run.expect("waiting")
            wait_for_ops(tmp_path, 5000 * burst)
            seen.append(optap.load(tmp_path))
            run.proceed()
        run.finish()
    final = optap.load(tmp_path)
    for burst, session in enumerate(seen, 1):
        assert not session.integrity.finished
        assert session.ops.equals(final.ops.head(5000 * burst))
    assert final.integrity.finished


@pytest.mark.parametrize("fault", ["none", "killed", "stalled"])
def test_a_run_through_mosquitto_is_whole(tmp_path, emit, fault):
    session = tmp_path / "session"
    steps = ["ops=5000", "wait", "ops=50000", "wait"]
    with Mosquitto(tmp_path) as broker, running("-o", session, "--broker", broker.url, emit, *steps) as run:
        run.expect("waiting")
        wait_for_ops(session, 5000)
        if fault != "none":
            broker.process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        run.proceed()
        wait_for_ops(session, 55_000)  # while the program is still running
        _, stderr = run.finish()
    assert assert_accounted_for(session, 55_000, stderr) == 0
    assert optap.load(session).integrity.finished
    assert fault == "stalled" or ("no connection to the broker" in stderr) == (fault == "killed")


@pytest.mark.lowest
def test_tls_and_passwords_are_checked(tmp_path, emit):
    key, certificate, passwords = tmp_path / "key.pem", tmp_path / "certificate.pem", tmp_path / "passwords"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    execute([need_program("openssl"), *request.split(), *names], check=True)
    execute([need_program("mosquitto_passwd"), "-c", "-b", passwords, "me", "s3cret"], check=True)
    with Mosquitto(tmp_path, f"certfile {certificate}\nkeyfile {key}\npassword_file {passwords}") as broker:
        flags, secrets = ["--broker", f"mqtts://me@127.0.0.1:{broker.port}"], {"OPTAP_BROKER_PASSWORD": "s3cret"}
        trusting = profile(
            tmp_path / "a", [emit, "ops=5"], flags=flags, env={**secrets, "OPTAP_BROKER_CA": certificate}
        )
        doubting = profile(tmp_path / "b", [emit, "ops=5"], flags=flags, env=secrets)
    assert trusting.session.integrity.warnings == []
    assert "certificate verify failed" in doubting.stderr
    assert "s3cret" not in doubting.stderr + (doubting.session.path / "session.json").read_text()


@pytest.mark.lowest
def test_with_no_daemon_the_records_wait_in_a_spool(tmp_path, emit):
    nobody = ["--broker", f"mqtt://127.0.0.1:{free_port()}", "--drain-timeout", "0.2"]
    done = cli("run", *nobody, "sh", "-c", f"{emit} ops=5000; exit 3", cwd=tmp_path)
    [spool] = tmp_path.iterdir()
    assert done.returncode == 3 and f"optap import {spool.name}" in done.stderr
    assert cli("import", spool, "-o", tmp_path / "whole").returncode == 0
    assert assert_accounted_for(tmp_path / "whole", 5000, "") == 0
    assert optap.load(tmp_path / "whole").integrity.finished

    spool.write_bytes(spool.read_bytes()[:-10])
    assert "cut off" in cli("import", spool, "-o", tmp_path / "cut").stderr
    assert not optap.load(tmp_path / "cut").integrity.finished
    spool.write_text("optap spool 2\n")
    assert_one_clear_line(cli("import", spool, "-o", tmp_path / "not"), "is not a spool")


@pytest.mark.lowest
def test_a_full_disk_is_reported_and_what_was_stored_opens(tmp_path, emit):
    small, kept, command = tmp_path / "small", tmp_path / "kept", shlex.join(OPTAP)
    small.mkdir()
    program = (
        f"{emit} ops=1000; until grep -q ops {small}/session.json; do sleep 0.05; done; {emit} ops=900000; echo done"
    )
    done = in_a_mount_namespace(
        f"mount -t tmpfs -o size=600k none {small}; {command} run -o {small} -- sh -c '{program}'; cp -r {small} {kept}"
    )
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert done.stderr.count("its share of the disk") == 1
    assert 0 < assert_accounted_for(kept, 901_000, done.stderr) <= 900_000


def test_no_room_for_a_ring_is_no_crash(tmp_path, emit):
    done = profile(tmp_path, ["sh", "-c", f"ulimit -f 8; {emit} ops=50"])
    assert "could not create its ring" in done.stderr
    assert assert_accounted_for(done.session.path, 50, done.stderr) == 50


def test_rings_take_nothing_from_dev_shm_and_outlast_its_clearing(tmp_path, emit):
    source = f"""
        import multiprocessing, os, shutil, optap
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(81)
        def work():
            with optap.range("worker"):
                barrier.wait(), barrier.wait()
        workers = [context.Process(target=work) for _ in range(80)]
        for worker in workers:
            worker.start()
        barrier.wait()
        print(shutil.disk_usage("/dev/shm").used, flush=True)
        os.system("rm -rf /dev/shm/*; {emit} ops=300000 churn=3")
        barrier.wait()
    """
    run = shlex.join([*OPTAP, "run", "-o", str(tmp_path / "session"), *python_script(tmp_path, source)])
    done = in_a_mount_namespace(f"mount -t tmpfs -o size=1100m none /dev/shm; {run}")
    assert int(done.stdout) <= 64 << 10
    assert assert_accounted_for(tmp_path / "session", 300_003, done.stderr) == 0
    assert len(optap.load(tmp_path / "session").ranges) == 80
    assert optap.load(tmp_path / "session").integrity.finished


def ring_memory(process):
    files = Path(f"/proc/{process.pid}/fd").iterdir()
    rings = {file.stat().st_ino: file.stat().st_blocks * 512 for file in files if "optap-ring " in str(file.resolve())}
    return list(rings.values())


@pytest.mark.parametrize(("ops", "most_bytes"), [(1, 40 * (16 << 10)), (16_000, 16 * (1 << 20) + 40 * (144 << 10))])
def test_rings_take_what_they_need_and_keep_to_a_total(tmp_path, emit, ops, most_bytes):
    many = f"exec 3<&0; for i in $(seq 40); do {emit} ops={ops} wait <&3 & done; wait"
    with running("-o", tmp_path, "sh", "-c", many, env={"OPTAP_RING_BYTES": 1 << 20}) as run:
        wait_for_ops(tmp_path, 40 * ops)
        sizes = ring_memory(recorder_of(run))
        assert assert_accounted_for(tmp_path, 40 * ops, run.finish()[1]) == 0
    assert len(sizes) == 40 and sum(sizes) <= most_bytes


def test_a_hang_is_named_even_if_optap_is_killed_with_the_program(tmp_path, emit):
    with running("-o", tmp_path, emit, "open=outer", "open=hung", "ops=1", "wait") as run:
        run.expect("waiting")
        wait_until(lambda: len(optap.load(tmp_path).integrity.open_ops) == 2, "the open ops")
    session = optap.load(tmp_path)
    outer, hung = session.integrity.open_ops.itertuples()
    assert (outer.name, hung.name, hung.parent, session.ops["parent"][0]) == ("outer", "hung", outer.id, hung.id)
    assert "hung" in cli("report", tmp_path).stderr


def test_more_live_processes_than_descriptors(tmp_path, emit):
    many = f"exec 3<&0; for i in $(seq 40); do {emit} ops=1 wait <&3 & done; wait"
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 256))}
    with running("-o", tmp_path, "sh", "-c", many, env={"OPTAP_RING_BYTES": 4096}, **limited) as run:
        run.expect("waiting")
        wait_for_ops(tmp_path, 40)
        assert assert_accounted_for(tmp_path, 40, run.finish()[1]) == 0
