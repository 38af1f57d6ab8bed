"""Imports the modules that `wheels` lists, and leaves the rest of an engine out.

A name from a module that is left out is a stand-in, or else a placeholder. A placeholder may be a
base class, a type hint or a decorator. Any use of it after the import raises, so none can quietly
change what the engine does.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from contextlib import contextmanager
from types import ModuleType

from . import wheels

_DEPENDENCIES = {"vllm": (), "sglang": ("flashinfer", "msgspec")}  # These are left out too.
_ABSENT = "vllm.third_party.triton_kernels"  # vLLM would take a placeholder for the real thing.


@contextmanager
def importing(engine, stand_ins):
    """Import the engine's modules inside. `stand_ins` is a dictionary by the imported name."""
    sys.meta_path.insert(0, _Finder((engine, *_DEPENDENCIES[engine]), stand_ins))
    _Placeholder.is_importing = True
    try:
        yield
    finally:
        _Placeholder.is_importing = False


class _Finder:
    def __init__(self, roots, stand_ins):
        self._roots, self._stand_ins = roots, stand_ins

    def find_spec(self, name, *_):
        if name in wheels.MODULES:
            path = wheels.find() / wheels.file_of(name)
            return importlib.util.spec_from_file_location(name, path)
        if name.partition(".")[0] in self._roots and name != _ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _LeftOut(spec.name, self._stand_ins)

    def exec_module(self, module):
        pass


class _LeftOut(ModuleType):
    def __init__(self, name, stand_ins):
        super().__init__(name)
        self._stand_ins = stand_ins

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        prefix = self.__name__ + "."
        if name in self._stand_ins:
            return self._stand_ins[name]
        if prefix + name in wheels.MODULES:
            return importlib.import_module(prefix + name)
        for inner in sorted(wheels.MODULES & sys.modules.keys()):  # Packages export their modules'.
            value = vars(sys.modules[inner]).get(name)
            if inner.startswith(prefix) and getattr(value, "__module__", None) == inner:
                return value
        return _placeholder(prefix + name)


class _Placeholder(type):
    is_importing = False

    def __getattr__(cls, name):
        if name.startswith("_") or "is_left_out" not in vars(cls):
            raise AttributeError(name)
        cls._allow_only_while_importing()
        return _placeholder(f"{cls.__name__}.{name}")

    def __call__(cls, *arguments, **_):
        cls._allow_only_while_importing()
        return arguments[0] if arguments and callable(arguments[0]) else cls

    def __getitem__(cls, _):
        cls._allow_only_while_importing()
        return cls

    def __bool__(cls):
        raise NotImplementedError(f"{cls.__name__} decides a branch, and needs a stand-in")

    def _allow_only_while_importing(cls):
        if not _Placeholder.is_importing:
            raise NotImplementedError(f"{cls.__name__} is used, and needs a stand-in")


def _placeholder(name):
    members = {"is_left_out": True, "__init_subclass__": classmethod(lambda *_, **__: None)}
    return _Placeholder(name, (), members)
