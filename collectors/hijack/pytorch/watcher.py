"""Hooks libraries once the program has imported them."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType

from .patching import Undo


def _hook_torch(torch: ModuleType) -> Undo:
    from .loader import start_probe

    if "OPTAP_SIMULATED_GPU" in os.environ:  # first, so that the probe finds its allocator loaded
        import_module("...simulator.cuda.install", __package__).install()
    return start_probe(torch)


def _hook_npu(torch_npu: ModuleType) -> Undo:
    from .npu.loader import follow_torch_npu

    if "OPTAP_SIMULATED_NPU" in os.environ:
        import_module("...simulator.ascend.pytorch.install", __package__).install()
    return follow_torch_npu(sys.modules["torch"], torch_npu)


def _hook_compiler(callback: ModuleType) -> Undo:
    from .compiled.compiling import mark_compilations

    return mark_compilations(callback)


def _hook_dynamo(convert_frame: ModuleType) -> Undo:
    from .compiled.compilations import follow_compilations

    return follow_compilations(convert_frame)


def _hook_inductor(output_code: ModuleType) -> Undo:
    from .compiled.kernels import follow_kernels

    return follow_kernels(output_code)


def _hook_old_inductor(compile_fx: ModuleType) -> Undo:
    """Before PyTorch 2.6 there is no output_code, and the hook only says so."""
    return (lambda: None) if "torch._inductor.output_code" in sys.modules else _hook_inductor(compile_fx)


def _hook_generate(generation: ModuleType) -> Undo:
    from .decoding import end_steps_at_tokens

    return end_steps_at_tokens(generation)


_HOOKS = {
    "torch": _hook_torch,
    "torch_npu": _hook_npu,
    "torch._dynamo.callback": _hook_compiler,
    "transformers.generation.utils": _hook_generate,
    "torch._dynamo.convert_frame": _hook_dynamo,
    "torch._inductor.output_code": _hook_inductor,
    "torch._inductor.compile_fx": _hook_old_inductor,
}


def _when_loaded(module: ModuleType, action: Callable[[], None]) -> None:
    """At once, or when the import that is under way ends."""
    spec = module.__spec__
    if spec and getattr(spec, "_initializing", False):
        usual = type(spec)

        def set_attribute(self: ModuleSpec, name: str, value: object) -> None:
            usual.__setattr__(self, name, value)
            if name == "_initializing":  # importlib's last act
                self.__class__ = usual
                action()

        spec.__class__ = type(usual.__name__, (usual,), {"__setattr__": set_attribute})
        return
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_globals is vars(module) and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    if frame:  # a lazy loader is running it, and lets go of its code afterwards
        weakref.finalize(frame.f_code, action).atexit = False
    else:
        action()


class ImportWatcher:
    """An import finder that lets the others find a module, and adds one step after it has loaded."""

    belongs_to_optap = True  # boot.py imports this file under another name, and so has another class

    def __init__(self, hooks: Mapping[str, Callable[[ModuleType], Undo]] = _HOOKS) -> None:
        self._hooks = hooks
        self._awaited: set[str] = set()
        self._undos: list[Undo] = []

    def install(self, *, count_tensors: bool = True) -> None:
        self._awaited = set(self._hooks)
        sys.meta_path.insert(0, self)
        for name in self._hooks:
            if module := sys.modules.get(name):
                _when_loaded(module, functools.partial(self._hook, name, module))
        if count_tensors and "torch" in self._hooks.keys() - self._awaited:
            from .earlier import count_earlier_tensors

            count_earlier_tensors(sys.modules["torch"])

    def uninstall(self) -> None:
        self._awaited = set()
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        while self._undos:
            self._undos.pop()()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        self._awaited.remove(name)  # while the search lasts, since another finder may ask this one in turn
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._awaited.add(name)
        # Patched on the instance, so the module keeps the very loader it would have had.
        if spec and (loader := spec.loader) and hasattr(loader, "__dict__") and not isinstance(loader, type):
            execute = loader.exec_module

            def execute_then_hook(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    vars(loader).pop("exec_module", None)
                    self._hook(name, module)

            vars(loader)["exec_module"] = execute_then_hook
        return spec

    def _hook(self, name: str, module: ModuleType) -> None:
        if name in self._awaited and name in sys.modules:  # which it is not after a failed import
            self._awaited.remove(name)
            with suppress(KeyError, OSError):  # the core is not to be found, as start_probe has said
                self._undos.append(self._hooks[name](module))
