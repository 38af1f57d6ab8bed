"""Settings, from keyword arguments or else from DEEP_EP_FAST_* variables."""

import difflib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from deep_ep_reference import ArgumentError

DEFAULT_TIMEOUT = 240.0
DEFAULT_STARTUP_TIMEOUT = 1800.0
_LONGEST_TIMEOUT = 365 * 24 * 3600.0
BACKENDS = ("auto", "fast", "reference", "check")
TIMEOUT_ACTIONS = ("raise", "fallback", "mask", "abort")
_LARGEST_NUMBER = 1 << 62
_PREFIX = "DEEP_EP_FAST_"
_VARIABLES = (
    *("BACKEND", "TIMEOUT", "STARTUP_TIMEOUT", "ON_TIMEOUT", "RANKS_PER_NODE", "RAIL_ONLY"),
    *(
        "ARENA_BYTES",
        "ARENA_FIXED",
        "COMBINE",
        "COPIES",
        "HANDLES",
        "CACHE_DIR",
        "DUMP_DIR",
        "NVTX",
    ),
)


def backend(given: str | None) -> str:
    return _choice("backend", given, BACKENDS)


def on_timeout(given: str | None, enable_shrink: bool) -> str:
    """`enable_shrink` counts as a keyword, and so wins over the variable."""
    action = _choice("on_timeout", given, TIMEOUT_ACTIONS)
    if enable_shrink and given is not None and action != "mask":
        raise ArgumentError(f"enable_shrink means on_timeout='mask', but on_timeout is {given!r}.")
    return "mask" if enable_shrink else action


def timeout(given: float | None, default: float = DEFAULT_TIMEOUT) -> float:
    name, value = _lookup("timeout", given)
    return seconds(name, default if value is None else value)


def startup_timeout(given: float | None, given_timeout: float | None) -> float | None:
    """None if neither it nor `timeout` is set."""
    for name, value in (_lookup("startup_timeout", given), _lookup("timeout", given_timeout)):
        if value is not None:
            return seconds(name, value)
    return None


def seconds(name: str, value: object) -> float:
    if not (number := _as_number(value)) > 0:
        raise ArgumentError(f"{name} must be a positive number of seconds, not {value!r}.")
    return min(number, _LONGEST_TIMEOUT)


def ranks_per_node() -> int | None:
    return _whole_number("ranks_per_node", smallest=1)


def rail_only() -> bool:
    return _choice("rail_only", None, ("0", "1")) == "1"


def arena_is_fixed() -> bool:
    return _choice("arena_fixed", None, ("0", "1")) == "1"


def arena_bytes() -> int | None:
    return _whole_number("arena_bytes", smallest=0)


def combine_pulls() -> bool:
    return _choice("combine", None, ("pull", "push")) == "pull"


def bulk_copies() -> bool:
    return _choice("copies", None, ("bulk", "plain")) == "bulk"


def handles() -> str:
    return _choice("handles", None, ("ipc", "fd", "fabric", "host"))


def nvtx() -> bool:
    return _choice("nvtx", None, ("0", "1")) == "1"


def cache_dir() -> Path:
    _, folder = _lookup("cache_dir", None)
    if folder is None:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "deep-ep-fast")
    return Path(os.path.expanduser(str(folder)))


def dump_dir() -> Path | None:
    _, folder = _lookup("dump_dir", None)
    return None if folder is None else Path(os.path.expanduser(str(folder)))


def check_variables() -> None:
    """Refuse a bad value at once, and not as a reason why the fast path cannot start."""
    for read in (rail_only, arena_bytes, arena_is_fixed, combine_pulls, bulk_copies, handles, nvtx):
        read()


def misspelt_variables() -> list[str]:
    """A sentence on each variable that looks like ours, and is not."""
    warnings = []
    for name in os.environ:
        prefix, found, setting = name.upper().replace("-", "_").partition("FAST_")
        is_ours = found and prefix.replace("_", "") == "DEEPEP"
        if is_ours and name not in (_PREFIX + known for known in _VARIABLES):
            close = difflib.get_close_matches(setting, _VARIABLES, n=1)
            advice = f" Did you mean {_PREFIX}{close[0]}?" if close else ""
            warnings.append(f"{name} is no setting of deep-ep-fast, and has no effect.{advice}")
    return warnings


def _lookup(keyword: str, given: object) -> tuple[str, object]:
    """The value, and the name under which the user set it."""
    if given is not None:
        return keyword, given
    variable = _PREFIX + keyword.upper()
    return variable, os.environ.get(variable, "").strip() or None


def _choice(keyword: str, given: str | None, choices: Sequence[str]) -> str:
    """The first choice is the default."""
    name, value = _lookup(keyword, given)
    choice = choices[0] if value is None else str(value).strip().lower()
    if choice not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return choice


def _whole_number(keyword: str, smallest: int) -> int | None:
    name, value = _lookup(keyword, None)
    if value is None:
        return None
    number = _as_number(value)  # Takes 2e9 too.
    if not (number.is_integer() and number >= smallest):
        raise ArgumentError(f"{name} must be a whole number of at least {smallest}, not {value!r}.")
    if number > _LARGEST_NUMBER:
        raise ArgumentError(f"{name} must be at most 2^62, not {value!r}.")
    return int(number)


def _as_number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan
