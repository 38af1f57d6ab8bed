"""Tables and plots of a run's results. `python bench/report.py FOLDER` makes them anew."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

Record = dict[str, Any]  # suite, subject, model, routing, tokens, sms, and figures by name.
FLOOR = "plain copy"
IMBALANCE = "busiest rank, % of the mean"

_COLUMNS = ("subject", "model", "routing", "tokens", "sms")
_Key = TypeVar("_Key")


def caption(run: dict[str, Any]) -> str:
    sharing = ", which the ranks share" if run["devices"] < run["ranks"] else ""
    settings = "".join(f"; {name}={value}" for name, value in run["settings"].items())
    return f"{run['ranks']} ranks on {run['devices']} x {run['card']}{sharing}{settings}"


def tables(run: dict[str, Any]) -> str:
    lines = [f"{caption(run)}; torch {run['torch']}. Times are in µs."]
    for suite, records in _group(run["records"], lambda record: record["suite"]).items():
        calls = list(dict.fromkeys(call for record in records for call in record["figures"]))
        lines += [
            f"\n## {suite}\n",
            _row([*_COLUMNS, *calls]),
            "|---" * (len(_COLUMNS) + len(calls)) + "|",
        ]
        for record in records:
            times = [_figure(record["figures"].get(call)) for call in calls]
            lines.append(_row([*(str(record[name] or "") for name in _COLUMNS), *times]))
    return "\n".join([*lines, *(f"\nSkipped: {reason}" for reason in run["skipped"])]) + "\n"


def write(run: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(run, indent=1) + "\n")
    (folder / "results.md").write_text(tables(run))
    try:
        _plot(run, "sms", "SMs a rank", ("throughput",), folder / "time_by_sms.png")
        _plot(
            run,
            "tokens",
            "tokens a rank",
            ("low-latency", "elastic-decoding", "throughput"),
            folder / "time_by_tokens.png",
        )
        _plot_imbalance(run, folder / "time_by_imbalance.png")
    except ImportError:
        print("The plots need matplotlib.", file=sys.stderr)


def _plot(run: dict[str, Any], axis: str, label: str, suites: tuple[str, ...], path: Path) -> None:
    """For each suite and subject, the longest series along `axis`."""
    from matplotlib.figure import Figure

    def all_but_the_axis(record: Record) -> tuple[object, ...]:
        return tuple(record[name] for name in _COLUMNS if name != axis)

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    records = [record for record in run["records"] if record["suite"] in suites]
    for (suite, subject), own in _group(records, lambda r: (r["suite"], r["subject"])).items():
        series = max(_group(own, all_but_the_axis).values(), key=len)
        series.sort(key=lambda record: record[axis])
        for call in series[0]["figures"] if len(series) > 1 else ():
            is_main = call in ("dispatch", "combine") or "+" in call
            if is_main or (axis == "sms" and "layout" not in call):
                name = call if call == FLOOR else f"{subject}: {call}"
                axes.plot(
                    [record[axis] for record in series],
                    [record["figures"][call] for record in series],
                    "k--" if call == FLOOR else "o-",
                    label=name if axis == "sms" else f"{name} ({suite}, {series[0]['model']})",
                )
    if not axes.lines:
        return
    axes.set(xlabel=label, ylabel="µs", title=caption(run))
    if axis == "sms":
        axes.set_ylim(bottom=0)
    else:
        axes.loglog()
    axes.grid(alpha=0.3)
    axes.legend(fontsize="x-small")
    figure.savefig(path, dpi=100)


def _plot_imbalance(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    records = [record for record in run["records"] if record["suite"] == "balancing"]
    for subject, own in _group(records, lambda record: record["subject"]).items():
        series = sorted((record["figures"] for record in own), key=lambda one: one[IMBALANCE])
        for call in (name for name in series[0] if IMBALANCE not in name):
            points = [(one[IMBALANCE] / 100, one[call] / 1000) for one in series]
            axes.plot(*zip(*points, strict=True), "o-", label=f"{subject}: {call}")
    if not axes.lines:
        return
    axes.set(xlabel="rows of the busiest rank / the mean, unbalanced", title=caption(run))
    axes.set(ylabel="ms a step", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(fontsize="x-small")
    figure.savefig(path, dpi=100)


def _group(records: Iterable[Record], key: Callable[[Record], _Key]) -> dict[_Key, list[Record]]:
    groups: dict[_Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def _figure(us: float | None) -> str:
    return "" if us is None else f"{us:.1f}" if us < 200 else f"{us:.0f}"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    write(json.loads(Path(sys.argv[1], "results.json").read_text()), Path(sys.argv[1]))
