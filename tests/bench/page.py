"""Keeps the tables and the chart of docs/performance.md in step with a run."""

import math
import re
from xml.sax.saxutils import escape

from harness import REPOSITORY

PAGE = REPOSITORY / "docs/performance.md"
CHART = REPOSITORY / "docs/performance.svg"
# The chart's bars: a label, and what the measure and the peer of its row begin with.
BARS = [
    ("A command, against ssh with ControlMaster", "exec -- true", "ssh, ControlMaster"),
    ("A command, against a new ssh", "exec -- true", "a new ssh"),
    ("256 MiB of output, against ssh", "256 MiB through cat, out", "ssh"),
    ("A cold boot, against stock Debian", "cold boot", "stock"),
    ("Waking a box, against our cold boot", "wake from suspend", "our cold boot"),
    ("A snapshot, against virsh save", "snapshot save", "virsh save"),
    ("Pulling a file of 10,000, against rsync", "pull of one changed file, 10,000", "rsync"),
    ("A forwarded port, against ssh -L", "128 MiB through a forwarded port", "ssh -L"),
    ("A throw-away sandbox, against srt", "run -- true", "srt"),
]
WIDTH, LABELS, ROW = 760, 360, 26


def write_table(area: str, text: str) -> None:
    block = re.compile(rf"(<!-- {area} -->\n).*?(<!-- end -->)", re.DOTALL)
    page, count = block.subn(lambda match: f"{match[1]}{text}\n{match[2]}", PAGE.read_text())
    if count != 1:
        raise ValueError(f"{PAGE} has no place for the area {area}")
    PAGE.write_text(page)


def ratio_of(measure: str, peer: str) -> float:
    for line in PAGE.read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) > 3 and cells[0].startswith(measure) and f"({peer}" in cells[2]:
            ratio = float(re.findall(r"[\d.]+", cells[3])[0])
            return ratio if cells[3].endswith("faster") else 1 / ratio
    raise ValueError(f"{PAGE} has no row for {measure} against {peer}")


def write_chart() -> None:
    ratios = [(label, ratio_of(measure, peer)) for label, measure, peer in BARS]
    decades = math.ceil(math.log10(max(ratio for _, ratio in ratios)))
    bottom = 40 + ROW * len(ratios)

    def x(ratio: float) -> int:
        return round(LABELS + math.log10(max(ratio, 1)) / decades * (WIDTH - LABELS - 50))

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="10" y="22" font-weight="bold">Times faster than the peer (logarithmic scale)</text>',
    ]
    for ratio in (10**decade for decade in range(decades + 1)):
        parts.append(f'<path d="M{x(ratio)} 36V{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x(ratio)}" y="{bottom + 18}" text-anchor="middle">{ratio}x</text>')
    for number, (label, ratio) in enumerate(ratios):
        y = 40 + ROW * number
        parts.append(f'<text x="{LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>')
        parts.append(f'<rect x="{LABELS}" y="{y}" width="{x(ratio) - LABELS}" height="18" fill="#2a6fb0"/>')
        parts.append(f'<text x="{x(ratio) + 6}" y="{y + 14}">{ratio:.3g}x</text>')
    CHART.write_text("\n".join([*parts, "</svg>\n"]))
