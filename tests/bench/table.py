"""The rows of the result table, and the verdict on each."""

from dataclasses import dataclass, field

HEADINGS = ("measure", "ours", "peer", "ratio", "target", "met")


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


@dataclass
class Table:
    """Times are in seconds."""

    rows: list[tuple[str, ...]] = field(default_factory=list)

    def add(self, measure: str, ours: str, peer: str, ratio: str, target: str, met: bool | None) -> None:
        verdict = {True: "yes", False: "NO", None: "-"}[met]
        self.rows.append((measure, ours, peer, ratio, target, verdict))

    def faster(self, measure: str, ours: float, peer: str, theirs: float, by: float | None) -> None:
        """The target is to be `by` times as fast as the peer. None only shows the ratio."""
        target = "-" if by is None else "no slower" if by == 1 else f"{by:g}x faster"
        ratio = f"{theirs / ours:.1f}x faster" if ours <= theirs else f"{ours / theirs:.1f}x slower"
        met = None if by is None else theirs >= by * ours
        self.add(measure, duration(ours), f"{duration(theirs)} ({peer})", ratio, target, met)

    def within(
        self, measure: str, ours: float, peer: str, theirs: float, factor: float, plus: float = 0
    ) -> None:
        """The target is to take at most `factor` times the peer's time, and `plus` seconds more."""
        target = f"within {factor:g}x" + (f" + {duration(plus)}" if plus else "")
        ratio, met = f"{ours / theirs:.2f}x", ours <= factor * theirs + plus
        self.add(measure, duration(ours), f"{duration(theirs)} ({peer})", ratio, target, met)

    def at_most(self, measure: str, value: float, limit: float, unit: str = "") -> None:
        ours, target = f"{value:.3g} {unit}".strip(), f"at most {limit:g} {unit}".strip()
        self.add(measure, ours, "-", "-", target, value <= limit)

    def skip(self, measure: str, reason: str) -> None:
        self.add(measure, f"skipped: {reason}", "-", "-", "-", None)

    def markdown(self) -> str:
        widths = [max(map(len, column)) for column in zip(HEADINGS, *self.rows)]
        lines = [HEADINGS, tuple("-" * width for width in widths), *self.rows]
        return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
