"""Makes `import deep_ep` give this library. No other package's files are touched."""

import importlib.util
import sys
from pathlib import Path

from deep_ep_reference import EPError

FOLDER = Path(__file__).resolve().parent / "site"  # It holds these modules, and no other.
_MODULES = {
    "deep_ep": "deep_ep/__init__.py",
    "deep_ep_cpp": "deep_ep_cpp.py",
    "hybrid_ep_cpp": "hybrid_ep_cpp.py",
}


def install_alias() -> None:
    """Makes `import deep_ep` give this library, in this process.

    Call it before anything imports `deep_ep`. Calling it again is harmless. To cover child
    processes too, start the program with `deep-ep-fast run --`.

    Raises:
        EPError: Another package has already been imported as `deep_ep`.
    """
    if (earlier := sys.modules.get("deep_ep")) is not None:
        origin = getattr(earlier, "__file__", None)
        if origin is not None and Path(origin).resolve() == FOLDER / _MODULES["deep_ep"]:
            return
        raise EPError(
            f"deep_ep has already been imported, from {origin}. Call install_alias() before "
            "importing the framework, or start the program with `deep-ep-fast run --`."
        )
    for name, path in _MODULES.items():
        spec = importlib.util.spec_from_file_location(name, FOLDER / path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
