"""What the checks find, and how it is shown."""

import json
import textwrap
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ...diagnosis.report import some_ranks

Status = Literal["ok", "note", "warning", "failed"]


class Finding(NamedTuple):
    check: str
    status: Status
    detail: str
    remedy: str = ""
    ranks: tuple[int, ...] = ()  # The ranks that found this.


class Diagnosis(NamedTuple):
    num_ranks: int
    findings: list[Finding]

    @property
    def has_failed(self) -> bool:
        return any(finding.status == "failed" for finding in self.findings)

    @property
    def has_fast_path(self) -> bool:
        ran = [finding.status for finding in self.findings if finding.check == "fast path"]
        return set(ran) == {"ok"}

    @property
    def summary(self) -> str:
        if self.has_failed:
            failed = dict.fromkeys(one.check for one in self.findings if one.status == "failed")
            return f"Not healthy: {', '.join(failed)}."
        if self.has_fast_path:
            return "Healthy: both backends work."
        return "Only the reference can run here, and it works."

    def as_json(self) -> str:
        flags = {"ok": not self.has_failed, "fast_path": self.has_fast_path}
        findings = [finding._asdict() for finding in self.findings]
        document = {**flags, "verdict": self.summary, "ranks": self.num_ranks, "checks": findings}
        return json.dumps(document, indent=2)

    def as_text(self) -> str:
        lines = []
        for check, status, detail, remedy, ranks in self.findings:
            where = f"{some_ranks(ranks)}: " if 0 < len(ranks) < self.num_ranks else ""
            body = "\n".join(filter(None, [where + detail, remedy and f"Remedy: {remedy}"]))
            lines.append(f"{status:<8}{check:<13}{textwrap.indent(body, ' ' * 21).lstrip()}")
        return "\n".join([*lines, "", self.summary])


def merge(by_rank: Sequence[Sequence[Finding]]) -> list[Finding]:
    """Ranks that found the same share a line. Checks keep their order."""
    merged: dict[Finding, list[int]] = {}
    for rank, findings in enumerate(by_rank):
        for finding in findings:
            merged.setdefault(finding._replace(ranks=()), []).append(rank)
    order = list(dict.fromkeys(finding.check for finding in merged))
    findings = [finding._replace(ranks=tuple(ranks)) for finding, ranks in merged.items()]
    return sorted(findings, key=lambda finding: order.index(finding.check))
