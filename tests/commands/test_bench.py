"""The benchmark runs and reports. Its times are not judged."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

SUITES = [
    "throughput",
    "elastic",
    "expanded",
    "classes",
    "deferred",
    "low-latency",
    "elastic-decoding",
    "fp4",
    "growth",
]
OPTIONS = "--ranks 2 --models gpt-oss --sms 4 2 --tokens 100 9 --decoding-tokens 1 2"


def test_one_command_writes_json_a_table_and_plots(tmp_path):
    script = Path(__file__).parents[2] / "bench" / "run.py"
    command = [sys.executable, script, *OPTIONS.split(), "--suites", *SUITES, "--out", tmp_path]
    printed = subprocess.check_output(command, text=True)
    records = json.loads((tmp_path / "results.json").read_text())["records"]
    assert list(dict.fromkeys(record["suite"] for record in records)) == SUITES
    figures = [item for record in records for item in record["figures"].items()]
    assert all(value > 0 for name, value in figures if "MiB" not in name and "%" not in name)
    few, many = (record["figures"] for record in records if record["suite"] == "growth")
    assert many["peak, MiB"] > many["rows, MiB"] > 5 * few["rows, MiB"]
    assert "| plain copy |" in printed and (tmp_path / "results.md").read_text() in printed
    assert {path.stem for path in tmp_path.glob("*.png")} == {"time_by_sms", "time_by_tokens"}


def test_a_waiting_ranks_store_traffic_does_not_grow_with_the_group(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    few, many = (import_module("store").measure(size, late_seconds=0.5) for size in (4, 16))
    late = "Each second that one rank is late"
    bytes_a_request = [figures[late].num_bytes / figures[late].requests for figures in (few, many)]
    assert bytes_a_request[1] < 1.2 * bytes_a_request[0]
    assert many["One report"].requests > 0 and many["Start-up"].requests > 0
