"""`deep-ep-fast rehearse`, as users run it."""

import os
import re
import subprocess
import sys


def test_it_shows_both_reports_whatever_the_jobs_settings_are():
    settings = {"DEEP_EP_FAST_BACKEND": "fast", "DEEP_EP_FAST_ON_TIMEOUT": "abort"}
    settings["DEEP_EP_FAST_TIMEOUT"] = "2"
    run = subprocess.run(
        [sys.executable, "-m", "deep_ep_fast", "rehearse", "--timeout", "1"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr
    late, cut = run.stdout.split("\n2. ")
    assert "PeerTimeout: dispatch: rank 0 waited 1 s for rank 2." in late
    assert re.search(r"rank 2 \(.*\) never made the call", late) and "in _load_batch" in late
    assert re.search(r"from \S*rehearsal.py:\d+", late) and late.count("OK:") == 1
    assert "All ranks redo the call on the reference" in cut and "did not arrive" in cut
    assert re.findall(r"OK: .* The backend: (\w+)", cut) == ["reference", "fast"]
