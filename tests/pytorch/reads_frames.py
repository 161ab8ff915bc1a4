"""Calls the reader of frames as an op would, with the GIL released. Runs on any Python from 3.9, without PyTorch."""

import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

sys.path.insert(0, sys.argv[1])
from collectors.hijack.pytorch.stacks import read_frames


class Label(ctypes.Structure):
    _fields_ = (("hash", ctypes.c_uint64), ("text", ctypes.c_char_p))


class Module:
    def __init__(self, **children):
        self._modules = children

    def __call__(self):
        return self.forward()

    def forward(self):
        return next(child() for child in self._modules.values()) if self._modules else site()


frames = read_frames(Module.__call__.__code__, [])
find_site = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(("optap_find_site", frames))
find_caller = ctypes.CFUNCTYPE(ctypes.POINTER(Label), ctypes.c_void_p)(("optap_find_caller", frames))


def site():
    labels = (ctypes.POINTER(Label) * 2)()
    line = sys._getframe().f_lineno + 1
    find_site((ctypes.c_void_p * 2)(), labels)
    assert labels[0].contents.text.decode() == f"{line}\n{__file__}"
    assert find_caller(None).contents.text.decode().split("\x1f") == [str(line + 2), "site", __file__, ""]
    return labels[1].contents.text.decode() if labels[1] else None


def check(number):
    tree = Module(**{f"outer{number}": Module(**{"größe_模_🙂": Module()})})
    for _ in range(20):
        assert tree() == f"outer{number}.größe_模_🙂\nModule.Module.Module"
    assert Module(_orig_mod=Module(inner=Module()))() == "inner\nModule.Module"  # as torch.compile wraps it
    assert (Module()(), site()) == ("Module\nModule", None)


def until_exit():
    while True:
        find_site((ctypes.c_void_p * 2)(), (ctypes.c_void_p * 2)())


with ThreadPoolExecutor(4) as pool:
    list(pool.map(check, range(200)))
threading.Thread(target=until_exit, daemon=True).start()
