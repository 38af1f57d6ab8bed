"""Makes `import deep_ep` give this library. No other package's files are touched."""

import importlib.util
import sys
from pathlib import Path

from deep_ep_reference import EPError

FOLDER = Path(__file__).resolve().parent / "site"  # It holds a package named deep_ep, and no other.


def install_alias() -> None:
    """Makes `import deep_ep` give this library, in this process.

    Call it before anything imports `deep_ep`. Calling it again is harmless. To cover child
    processes too, start the program with `deep-ep-fast run --`.

    Raises:
        EPError: Another package has already been imported as `deep_ep`.
    """
    spec = importlib.util.spec_from_file_location("deep_ep", FOLDER / "deep_ep" / "__init__.py")
    assert spec is not None and spec.loader is not None and spec.origin is not None
    if (earlier := sys.modules.get("deep_ep")) is not None:
        origin = getattr(earlier, "__file__", None)
        if origin is not None and Path(origin).resolve() == Path(spec.origin):
            return
        raise EPError(
            f"deep_ep has already been imported, from {origin}. Call install_alias() before "
            "importing the framework, or start the program with `deep-ep-fast run --`."
        )
    module = sys.modules["deep_ep"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
