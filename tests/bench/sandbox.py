"""The bubblewrap backend, against bare bwrap and Anthropic's sandbox runtime."""

import shutil
import subprocess
from pathlib import Path
from typing import Optional

from bench.runner import Bench
from harness import CACHE, REPOSITORY, Box

SRT = "@anthropic-ai/sandbox-runtime@0.0.78"
BARE = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
COMPILE = "for f in proto/*.c; do cc -O2 -D_GNU_SOURCE -I. -c $f -o /dev/null || exit; done"


def find_srt() -> Optional[Path]:
    program = CACHE / "agentbox/bench/srt/bin/srt"
    if not all(map(shutil.which, ("npm", "socat", "rg"))):
        return None
    if not program.exists():
        subprocess.run(["npm", "install", "-g", "--prefix", program.parent.parent, SRT], check=True, stdout=2)
    return program


def throw_away(bench: Bench, box: Box, size: str, by: int, srt: Optional[Path]) -> None:
    measure = f"run -- true, {size}"
    ours = bench.time(bench.command(box, box.argv("run", "--", "true")), 30)
    if srt:
        bench.faster(measure, ours, "srt", bench.time(bench.command(box, [srt, "true"]), 15), by=by)
    else:
        bench.skip(measure, "srt needs npm, socat and ripgrep")


def run(bench: Bench) -> None:
    sources = {f"proto/{path.name}": path.read_bytes() for path in (REPOSITORY / "proto").glob("*.[ch]")}
    box = bench.host.project("bwrap", files=sources, git=True).up()
    box.exec("true")
    ours = bench.time(bench.command(box, box.argv("exec", "--", "true")), 150)
    bare = bench.time(bench.command(box, [*BARE, "true"]), 150)
    bench.faster("exec -- true, in a sandbox", ours, "bare bwrap", bare, by=2)

    # In turns, and the best of each, because 5% is less than a busy machine's drift.
    inside = bench.command(box, box.argv("exec", "--", "sh", "-c", COMPILE))
    outside = bench.command(box, ["sh", "-c", COMPILE])
    rounds = [(bench.time(inside, 1), bench.time(outside, 1)) for _ in range(2 if bench.quick else 5)]
    ours, theirs = map(min, zip(*rounds))
    bench.within("a compile, in a sandbox", ours, "the host", theirs, factor=1.05)

    srt = find_srt()
    throw_away(bench, box, f"{len(sources)} files", 10, srt)
    many = {f"src/{n // 50}/{n}.c": f"int value_{n} = {n};\n" * 100 for n in range(10000)}
    throw_away(bench, bench.host.project("bwrap", files=many, git=True), "10,000 files", 1, srt)
