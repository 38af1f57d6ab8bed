"""deep_ep_fast under DeepEP's name, and under the inner module paths of all its versions."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import deep_ep_fast
from deep_ep_fast import *  # noqa: F403

__version__ = "2.5.0"  # The newest DeepEP whose API this offers. Frameworks compare it.

_PATHS = (  # Each has all the names, and comes after its package.
    *("_C", "buffer", "comm", "hybrid_ep_buffer", "utils", "utils.envs", "utils.event"),
    *("buffers", "buffers.base", "buffers.elastic", "buffers.ep", "buffers.legacy"),
)


def _add(path: str) -> None:
    module = sys.modules[path] = module_from_spec(ModuleSpec(path, None, is_package=True))
    vars(module).update({name: getattr(deep_ep_fast, name) for name in deep_ep_fast.__all__})
    package, _, name = path.rpartition(".")
    setattr(sys.modules[package], name, module)


for _path in _PATHS:
    _add(f"{__name__}.{_path}")
