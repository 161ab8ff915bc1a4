"""Whether optap may attach to a process, and what to change if not."""

from __future__ import annotations

import os
import pwd
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from optap.collectors.hijack import processes

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")

_CAP_SYS_PTRACE = 1 << 19


def status(pid: int | str, field: str) -> list[str]:
    found = re.search(rf"^{field}:(.*)", os.fsdecode(processes.read(pid, "status")), re.MULTILINE)
    return found[1].split() if found else []


def user_of(pid: int) -> int:
    return int(status(pid, "Uid")[1])


def as_its_user(pid: int) -> dict[str, Any]:
    """For `subprocess`. Another user's Python must not be run with root's rights."""
    if (user := user_of(pid)) == os.geteuid():
        return {}
    groups = [*map(int, status(pid, "Groups"))]
    return {"user": user, "group": int(status(pid, "Gid")[1]), "extra_groups": groups, "cwd": "/", "env": {}}


def why_forbidden(pid: int) -> str:
    """For a process whose memory the system has refused to open."""
    scope = 0
    with suppress(OSError):
        scope = int(YAMA.read_text())
    may_trace = int(status("self", "CapEff")[0], 16) & _CAP_SYS_PTRACE
    if scope >= 3:
        return "kernel.yama.ptrace_scope is 3, which only a reboot can lower: start the program with `optap run`"
    if os.geteuid() == 0 and not may_trace:
        return "optap lacks CAP_SYS_PTRACE: in Docker add `--cap-add SYS_PTRACE`, in Kubernetes the same capability"
    if (user := user_of(pid)) != os.geteuid() != 0:
        return f"it belongs to {_name_of(user)}: run optap as that user, or with sudo"
    if scope and not may_trace:
        return f"kernel.yama.ptrace_scope is {scope}: run optap with sudo, or `sudo sysctl kernel.yama.ptrace_scope=0`"
    if not may_trace:
        return "it has changed its user or has rights that optap lacks: run optap with sudo"
    return "a security module such as AppArmor or SELinux forbids it: allow ptrace in optap's profile"


def why_apart(pid: int, files: list[Path]) -> str | None:
    """The process must reach optap's sockets and `files`, and the two must agree on its number."""
    try:
        is_near = all(Path(f"/proc/{pid}/ns/{kind}").samefile(f"/proc/self/ns/{kind}") for kind in ("pid", "net"))
        is_near = is_near and all(file.samefile(f"/proc/{pid}/root{file.resolve()}") for file in files)
    except FileNotFoundError:
        is_near = False
    if is_near:
        return None
    inner = (status(pid, "NSpid") or [str(pid)])[-1]
    return (
        f"it is in another container or namespace: install optap there, and run `optap attach {inner}` inside, "
        f"as through `docker exec --privileged` or `nsenter -a -t {pid}`"
    )


def _name_of(user: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(user).pw_name
    return f"user {user}"


def can_read(pid: int, file: Path) -> bool:
    """By the modes alone, since root cannot ask for another user."""
    if (user := user_of(pid)) in (0, os.geteuid()):
        return True
    groups = {*map(int, status(pid, "Groups")), int(status(pid, "Gid")[1])}

    def allows(path: Path, right: int) -> bool:
        found = path.stat()
        return bool(found.st_mode >> (6 if found.st_uid == user else 3 if found.st_gid in groups else 0) & right)

    return allows(file, os.R_OK) and all(allows(it, os.X_OK) for it in (*file.parents, *file.resolve().parents))
