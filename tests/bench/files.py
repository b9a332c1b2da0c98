"""The live copy, against rsync over SSH and a 9p share. One box serves all sizes, and its project grows."""

import itertools
import os
import statistics
import time

from bench.runner import Bench
from bench.table import duration
from harness import Box

CONFIG = 'packages.extra = [ "rsync" ]; mounts = [ { hostPath = "."; dest = "/mnt/share"; } ];'
EDITED = "d0/0/f0.c"
# Over 9p the index cannot be refreshed, and would not match the inodes; this spares git hashing every file.
STATUS_ON_9P = "cd /mnt/share; git -c core.checkStat=minimal -c core.trustctime=false status"
TIMED_OUT = 124
PATIENCE = 12  # seconds that a peer gets at least


def grow(box: Box, first: int, count: int) -> None:
    """Sources of about 2 KiB, twenty to a folder, in a packed repository whose index is fresh."""
    past = time.time() - 60
    for n in range(first, count):
        path = box.write(f"d{n // 1000}/{n // 20}/f{n}.c", f"int f{n}(void) {{ return {n}; }}\n" * 64)
        os.utime(path, (past, past))
    for words in (["add", "-A"], ["commit", "-qm", "More"], ["repack", "-adq", "--window=0"]):
        box.git("-c", "gc.auto=0", "-c", "core.bigFileThreshold=1", *words)
    os.sync()


class Contest:
    """The measures at one size."""

    def __init__(self, bench: Bench, box: Box, count: int) -> None:
        self.bench, self.box, self.size = bench, box, f"{count:,} files"
        self.runs = 3 if count < 100_000 else 1
        self.ssh = bench.ssh(box)
        self.serial = itertools.count(count)

    def ours(self, *arguments: str) -> list[str]:
        return list(self.box.argv(*arguments))

    def rsync(self, *words: str) -> list[str]:
        return [
            "rsync",
            "-e",
            " ".join(self.ssh[:-1]),
            *(w.replace("box:", f"{self.ssh[-1]}:") for w in words),
        ]

    def race(self, measure: str, ours: float, peer: str, argv: list[str], by: int) -> None:
        """Runs the peer once. It may take many minutes, so it is stopped just past the target."""
        limit = max(1.05 * by * ours, PATIENCE)
        start = time.perf_counter()
        ran = self.box.host.command("timeout", str(limit), *argv, cwd=self.box.path, check=False)
        theirs = time.perf_counter() - start
        measure = f"{measure}, {self.size}"
        if ran.returncode == TIMED_OUT:
            stopped, ratio = f"stopped at {duration(limit)} ({peer})", f"over {limit / ours:.1f}x faster"
            self.bench.add(measure, duration(ours), stopped, ratio, f"{by}x faster", True)
        elif ran.returncode:
            raise RuntimeError(f"{argv} exited with {ran.returncode}\n{ran.stderr}")
        else:
            self.bench.faster(measure, ours, peer, theirs, by)

    def first_copy(self) -> float:
        """A copy that is moved away behind the daemon's back is made anew by the next command."""

        def put_aside() -> None:
            self.box.host.command(*self.ssh, f"mv project aside-{next(self.serial)}; sync")

        ours = self.bench.time(self.bench.command(self.box, self.ours("exec", "true")), self.runs, put_aside)
        self.box.sh(f"test -f {EDITED} -a -f .git/HEAD; sync")
        return ours

    def race_first_copy(self, ours: float) -> None:
        over_ssh = self.rsync("-a", "./", f"box:by-ssh-{next(self.serial)}/")
        self.race("first copy", ours, "rsync over SSH", over_ssh, 3)
        from_9p = self.ours("exec", "-c", f"rsync -a /mnt/share/ ~/by-9p-{next(self.serial)}/")
        self.race("first copy", ours, "rsync from 9p", from_9p, 3)

    def git_status(self) -> None:
        status = self.bench.command(self.box, self.ours("exec", "git", "status"))
        first = self.bench.time(status, 1)
        self.bench.add(f"first git status, which hashes, {self.size}", duration(first), "-", "-", "-", None)
        self.race(
            "git status", self.bench.time(status, self.runs), "9p", self.ours("exec", "-c", STATUS_ON_9P), 5
        )

    def host_edit(self) -> None:
        """In turns, so that a drift of the machine's speed falls on both."""
        bench, box = self.bench, self.box
        true, cat = (bench.command(box, self.ours("exec", *argv)) for argv in (["true"], ["cat", EDITED]))
        turns = [
            (bench.time(true, 1), bench.time(cat, 1, lambda: box.write(EDITED, f"{next(self.serial)}\n")))
            for _ in range(45)
        ]
        idle, ours = (statistics.median(turn[side] for turn in turns) for side in (0, 1))
        bench.within(f"edit one file, then exec -- cat, {self.size}", ours, "exec -- true", idle, factor=2)

    def box_edit(self) -> None:
        def edit() -> None:
            self.box.sh(f"echo {next(self.serial)} >> {EDITED}")

        times = {
            c: self.bench.time(self.bench.command(self.box, self.ours(c)), 9, edit) for c in ("diff", "pull")
        }
        back = self.rsync("-rlptO", "--exclude=.git", "box:project/", "./")
        theirs = self.bench.time(self.bench.command(self.box, back), self.runs, edit)
        for command, ours in times.items():
            self.bench.faster(
                f"{command} of one changed file, {self.size}", ours, "rsync over SSH", theirs, 3
            )


def run(bench: Bench) -> None:
    bench.host.env["AGENTBOX_VIRTIOFSD"] = "none"
    bench.host.run("daemon", "stop")
    box = bench.host.project(config=CONFIG, git=True).up()
    counts = (0, 100, 10_000) if bench.quick else (0, 100, 10_000, 100_000)
    for before, count in itertools.pairwise(counts):
        grow(box, before, count)
        contest = Contest(bench, box, count)
        first_copy = contest.first_copy()
        contest.git_status()
        contest.host_edit()
        contest.box_edit()
        # Last, since a peer that was stopped leaves the guest's disk and caches busy.
        contest.race_first_copy(first_copy)
