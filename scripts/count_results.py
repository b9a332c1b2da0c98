"""Prints one line of totals over JUnit reports. A report that is missing counts as a failure."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    if tags & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in tags else "passed"


def main(reports: list[str]) -> int:
    totals: Counter[str] = Counter()
    for report in map(Path, reports):
        if report.exists():
            totals.update(map(outcome, ElementTree.parse(report).iter("testcase")))
        else:
            print(f"{report} was not written", file=sys.stderr)
            totals["failed"] += 1
    print(", ".join(f"{totals[name]} {name}" for name in ("passed", "failed", "skipped")))
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
