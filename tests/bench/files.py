"""The live copy, against rsync over SSH and a 9p share."""

import itertools
import shutil
import subprocess
from pathlib import Path
from typing import Callable, Sequence

from bench.runner import Bench
from bench.table import duration
from harness import Box

CONFIG = """packages.extra = [ "rsync" ];
mounts = [ { hostPath = "../share"; dest = "/mnt/share"; writable = true; } ];"""
EDITED = "d0/0/f0.c"
TIMED_OUT = 124


def make_project(bench: Bench, count: int) -> Box:
    """Sources of about 2 KiB, twenty to a folder, in a packed repository; and a twin to share over 9p."""
    files = {
        f"d{n // 1000}/{n // 20}/f{n}.c": f"int f{n}(void) {{ return {n}; }}\n" * 64 for n in range(count)
    }
    box = bench.host.project(config=CONFIG, files=files)
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Begin"], ["gc", "-q"]):
        box.git("-c", "gc.auto=0", *words)
    shutil.copytree(box.path, box.path.parent / "share/tree")
    box.up()
    return box


def against_9p(bench: Bench, box: Box, measure: str, ours: float, peer: str, text: str, by: int) -> None:
    """A large tree takes many minutes over 9p, so the peer is stopped once it is well past the target."""
    limit = max(2 * by * ours, 10)
    statuses = []

    def work() -> None:
        statuses.append(
            box.run("exec", "--timeout", str(limit), "-c", text, check=False, timeout=None).returncode
        )

    theirs = bench.time(work, 1)
    if statuses[0] == TIMED_OUT:
        ratio = f"over {limit / ours:.1f}x faster"
        bench.add(measure, duration(ours), f"over {duration(limit)} ({peer})", ratio, f"{by}x faster", True)
    elif statuses[0]:
        raise subprocess.CalledProcessError(statuses[0], text)
    else:
        bench.faster(measure, ours, peer, theirs, by)


def rsync(bench: Bench, box: Box, source: str, target: str, *options: str) -> Callable[[], None]:
    *ssh, name = bench.ssh(box)
    paths = (path.replace("box:", f"{name}:") for path in (source, target))
    return bench.command(box, ["rsync", "-a", *options, "-e", " ".join(ssh), *paths])


def first_copy(bench: Bench, box: Box, size: str, runs: int) -> None:
    """A copy that is removed behind the daemon's back is made anew by the next command, from nothing."""

    def clear(folder: str) -> Callable[[], None]:
        argv: Sequence[str] = [*bench.ssh(box), f"rm -rf {folder}; sync"]
        return bench.command(box, argv)

    ours = bench.time(bench.command(box, box.argv("exec", "--", "true")), runs, before=clear("project"))
    box.exec("test", "-f", EDITED, "-a", "-f", ".git/HEAD")
    theirs = bench.time(rsync(bench, box, "./", "box:by-ssh/"), runs, before=clear("by-ssh"))
    bench.faster(f"first copy, {size}", ours, "rsync over SSH", theirs, by=3)
    against_9p(
        bench, box, f"first copy, {size}", ours, "rsync from 9p", "rsync -a /mnt/share/tree/ ~/by-9p/", 3
    )


def one_edit(bench: Bench, box: Box, size: str) -> None:
    serial = itertools.count()
    path: Path = box.path / EDITED
    idle = bench.time(bench.command(box, box.argv("exec", "--", "true")), 60)
    cat = bench.command(box, box.argv("exec", "--", "cat", EDITED))
    ours = bench.time(cat, 60, before=lambda: path.write_text(f"{next(serial)}\n"))
    bench.within(f"edit one file, then exec -- cat, {size}", ours, "exec -- true", idle, factor=2)

    def edit(folder: str) -> Callable[[], object]:
        return lambda: box.sh(f"echo {next(serial)} >> ~/{folder}/{EDITED}")

    back = rsync(bench, box, "box:by-ssh/", f"{box.path.parent}/share/tree/", "--exclude=.git")
    theirs = bench.time(back, 3, before=edit("by-ssh"))
    for command in ("diff", "pull"):
        ours = bench.time(bench.command(box, box.argv(command)), 9, before=edit("project"))
        bench.faster(f"{command} of one changed file, {size}", ours, "rsync over SSH", theirs, by=3)


def git_status(bench: Bench, box: Box, size: str) -> None:
    """Each side first gets a run that brings its index up to date; over 9p that is done from the host."""
    status = bench.command(box, box.argv("exec", "--", "git", "status"))
    status()
    ours = bench.time(status, 6)
    options = ("-c", "core.checkStat=minimal", "-c", "core.trustctime=false")
    box.host.command("git", *options, "status", cwd=box.path.parent / "share/tree")
    against_9p(
        bench,
        box,
        f"git status, {size}",
        ours,
        "9p",
        f"cd /mnt/share/tree; git {' '.join(options)} status",
        5,
    )


def run(bench: Bench) -> None:
    bench.host.env["AGENTBOX_VIRTIOFSD"] = "none"
    bench.host.run("daemon", "stop")
    for count in (100, 10_000) if bench.quick else (100, 10_000, 100_000):
        box, size = make_project(bench, count), f"{count:,} files"
        first_copy(bench, box, size, 3 if count < 100_000 else 1)
        one_edit(bench, box, size)
        git_status(bench, box, size)
        box.destroy()
