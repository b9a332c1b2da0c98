"""The bubblewrap backend, against bare bwrap and Anthropic's sandbox runtime."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any, Optional

from bench.runner import Bench
from bench.turns import in_turns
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


def cloned_project(bench: Bench, files: dict[str, Any]) -> Box:
    """Its objects are packed, as after a clone. Left to itself, git would pack them while we measure."""
    box: Box = bench.host.project("bwrap", files=files)
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Begin"], ["gc", "-q"]):
        box.git("-c", "gc.auto=0", *words)
    os.sync()
    return box


def throw_away(bench: Bench, box: Box, size: str, by: int, srt: Optional[Path]) -> None:
    if not srt:
        bench.skip(f"run -- true, {size}", "srt needs npm, socat and ripgrep")
        return
    ways = {"run -- true": by, "run --write -- true": None, "run -- touch new": None}
    works = [bench.command(box, box.argv(*way.split())) for way in ways]
    theirs, *times = in_turns(bench, 12, bench.command(box, [srt, "true"]), *works)
    for (way, target), ours in zip(ways.items(), times):
        bench.faster(f"{way}, {size}", ours, "srt true", theirs, by=target)


def against_host(bench: Bench, box: Box, runs: int, argv: list[str], prefix: list[str]) -> list[float]:
    inside = bench.command(box, box.argv("exec", "--", *argv))
    return in_turns(bench, runs, inside, bench.command(box, [*prefix, *argv]))


def run(bench: Bench) -> None:
    sources = {f"proto/{path.name}": path.read_bytes() for path in (REPOSITORY / "proto").glob("*.[ch]")}
    box = cloned_project(bench, sources).up()
    ours, bare = against_host(bench, box, 300, ["true"], BARE)
    bench.faster("exec -- true, in a sandbox", ours, "bare bwrap", bare, by=2)
    ours, theirs = against_host(bench, box, 7, ["sh", "-c", COMPILE], [])
    bench.within("a compile, in a sandbox", ours, "the host", theirs, factor=1.05)

    srt = find_srt()
    throw_away(bench, box, f"{len(sources)} files", 10, srt)
    many = {f"src/{n // 50}/{n}.c": f"int value_{n} = {n};\n" * 100 for n in range(10000)}
    throw_away(bench, cloned_project(bench, many), "10,000 files", 1, srt)
