"""A run's outcomes as JUnit XML, with a test case for each cell."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from .running import Outcome

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")


def write_junit(outcomes: Sequence[Outcome], module: str, seed: int, path: Path) -> None:
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name=f"conformance of {module}",
        tests=str(len(outcomes)),
        failures=str(sum(bool(outcome.failures) for outcome in outcomes)),
        skipped=str(sum(outcome.skipped is not None for outcome in outcomes)),
        time=f"{sum(outcome.seconds for outcome in outcomes):.1f}",
    )
    SubElement(SubElement(suite, "properties"), "property", name="seed", value=str(seed))
    for outcome in outcomes:
        promise, *labels = outcome.cell.labels
        name, seconds = ", ".join(labels), f"{outcome.seconds:.2f}"
        case = SubElement(suite, "testcase", classname=promise, name=name, time=seconds)
        if outcome.skipped is not None:
            SubElement(case, "skipped", message=outcome.skipped)
            continue
        for failure in outcome.failures:
            text = _NOT_XML.sub("?", str(failure))
            SubElement(case, "failure", message=text.partition("\n")[0]).text = text
        backends = ", ".join(sorted(outcome.backends))
        dropped = f", {outcome.dropped} dropped" if outcome.dropped else ""
        summary = f"{outcome.passed} cases passed{dropped}. Backend: {backends}."
        SubElement(case, "system-out").text = summary
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(path, "utf-8", xml_declaration=True)
