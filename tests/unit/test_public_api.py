"""Programs written against the released API keep working. Names and options may be added.

data/released_api.json maps each released name, command and flag to its parameters, or to null if
it has none. A parameter is its name, whether it may be passed by position, and its default:
"required", the repr of a plain value, or "optional" for any other.
"""

import inspect
import json
import pkgutil
from importlib import metadata
from pathlib import Path

import pytest
import typer

import deep_ep_fast as ep

RELEASED = json.loads((Path(__file__).parents[1] / "data" / "released_api.json").read_text())


def command_lines():
    program = metadata.entry_points(group="console_scripts")["deep-ep-fast"]
    lines = set()
    for name, command in typer.main.get_command(program.load()).commands.items():
        flags = [f" {flag}" for parameter in command.params for flag in parameter.opts]
        lines |= {f"{program.name} {name}{flag}" for flag in ["", *flags]}
    return lines


def default_of(parameter):
    if parameter.default is parameter.empty:
        return "required"
    is_plain = parameter.default is None or isinstance(parameter.default, int | float | str)
    return repr(parameter.default) if is_plain else "optional"


def broken_parameters(function, released):
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return ["its signature"]
    current = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    positional = [name for name, one in current.items() if one.kind is not one.KEYWORD_ONLY]
    broken = []
    for place, (name, is_positional, default) in enumerate(released):
        parameter = current.pop(name, None)
        if (
            parameter is None
            or (is_positional and positional[place : place + 1] != [name])
            or default not in ("required", default_of(parameter))
        ):
            broken.append(name)
    return broken + [name for name, added in current.items() if added.default is added.empty]


def breaks(released):
    """What is gone, and which parameters no longer take the calls that they took."""
    found, commands = {}, command_lines()
    for name, parameters in released.items():
        if name.startswith("deep-ep-fast "):
            if name not in commands:
                found[name] = "gone"
            continue
        try:
            value = pkgutil.resolve_name(name.replace(".", ":", 1))
        except AttributeError:
            found[name] = "gone"
            continue
        if parameters is not None and (broken := broken_parameters(value, parameters)):
            found[name] = broken
    return found


def test_all_that_was_released_is_still_offered():
    assert RELEASED and breaks(RELEASED) == {}


def test_a_removed_name_command_or_flag_is_noticed(monkeypatch):
    monkeypatch.delattr(ep.Buffer, "dispatch")
    never_there = {"deep-ep-fast mend": None, "deep-ep-fast doctor --mend": None}
    gone = ["deep_ep_fast.Buffer.dispatch", *never_there]
    assert breaks(RELEASED | never_there) == dict.fromkeys(gone, "gone")


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda x, rows=1, *, wait=True: None, []),
        (lambda x=None, rows=1, more=0, wait=True, **others: None, []),
        (lambda x, *, wait=True: None, ["rows"]),
        (lambda x, rows=1, **others: None, ["wait"]),
        (lambda x, more=0, rows=1, *, wait=True: None, ["rows"]),
        (lambda x, *, rows=1, wait=True: None, ["rows"]),
        (lambda x, rows=2, *, wait=True: None, ["rows"]),
        (lambda x, rows, *, wait=True: None, ["rows"]),
        (lambda x, rows=1, *, wait=True, more: None, ["more"]),
    ],
)
def test_a_removed_or_changed_parameter_is_noticed(function, broken, monkeypatch):
    monkeypatch.setattr(ep, "example", function, raising=False)
    parameters = [["x", True, "required"], ["rows", True, "1"], ["wait", False, "True"]]
    assert breaks({"deep_ep_fast.example": parameters}).get("deep_ep_fast.example", []) == broken
