"""What the program is made to run. It starts a thread that asks optap what to do, and ends if optap is not there.

The program may come to it long after optap was killed. So it is an installed file rather than a temporary one, and
holds no settings. It is run as text, and imports little: an import could run a file of the program's.
"""

import _thread
import sys

PACKAGE = "_optap_attached"  # a private name for optap's collectors folder, which adds nothing to sys.path
SOCKET = "\0optap-attach-{}"  # abstract, so that it ends with optap
_PATIENCE_S = 5
_LONGEST_ORDER = 1 << 16


def ask(name: "int | str", state: str) -> "dict[str, object]":
    """Empty if it is time to leave. No descriptor stays open, since the program may close or reuse any."""
    import _socket
    import marshal
    import posix

    line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        line.settimeout(_PATIENCE_S)
        line.connect(SOCKET.format(name))
        _, user, _ = memoryview(line.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
        if user not in (0, posix.geteuid()):
            return {}
        line.send(f"{_thread.get_native_id()} {state}".encode(), _socket.MSG_NOSIGNAL)
        return dict(marshal.loads(line.recv(_LONGEST_ORDER)))
    except (OSError, EOFError):
        return {}
    finally:
        line.close()


def _join() -> None:
    import posix

    package = type(sys)(PACKAGE)
    if sys.modules.setdefault(PACKAGE, package) is not package:  # it was invited twice
        return
    try:
        if order := ask(posix.getpid(), "arrived"):
            package.__path__ = [str(order["folder"])]
            __import__(f"{PACKAGE}.hijack.attach.inside.agent", fromlist=["Agent"]).Agent(ask, order).run()
    except BaseException as error:  # nothing may reach the program's stderr
        ask(posix.getpid(), f"failed {error!r}")
    finally:
        if sys.modules.get(PACKAGE) is package:
            del sys.modules[PACKAGE]


if not globals().get("__package__"):  # optap imports this file for its names
    _thread.start_new_thread(_join, ())
