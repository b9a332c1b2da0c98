"""Each command that has no peer, in a small setting and a large one, and `status` beside a busy box."""

import itertools
import statistics
import subprocess
import time
from typing import Callable

from bench.runner import Bench
from harness import Box, spare_cache

# A command, and what runs untimed before it. {n} is new for each run.
COMMANDS = [
    ("status", ""),
    ("list", ""),
    ("up", ""),
    ("allow", ""),
    ("doctor", ""),
    ("check", ""),
    ("history", ""),
    ("logs", ""),
    ("ps", ""),
    ("exec --detach -- true", ""),
    ("net allow h{n}.test", ""),
    ("net log", ""),
    ("secret list", ""),
    ("push", ""),
    ("cp d0 box:/tmp/{n}", ""),
    ("cp box:d0 ../{n}", ""),
    ("snapshot save s{n}", ""),
    ("snapshot list", ""),
    ("snapshot restore r{n}", "snapshot save r{n}"),
    ("snapshot rm r{n}", "snapshot save r{n}"),
    ("fork f{n}", ""),
    ("--box g{n} destroy", "fork g{n}"),
    ("stop", "up"),
    ("restart", ""),
    ("gc", ""),
    ("status", "daemon stop"),
]
numbers = itertools.count()


def make_setting(bench: Bench, backend: str, scale: int) -> Box:
    """At scale 100: 10,000 files, 5,000 commands run, 100 jobs, rules and other boxes, and 5 snapshots."""
    files = {f"d{n % 10}/{n // 200}/f{n}": f"line {n}\n" * 200 for n in range(100 * scale)}
    box: Box = bench.host.project(backend, files=files, git=True).up()
    other = bench.host.project("bwrap")
    for number in range(scale):
        for _ in range(50):
            box.rpc("exec", argv=["true"])
        box.rpc("exec", argv=["seq", "1000"], detach=True)
        box.run("net", "allow", f"host{number}.test")
        other.sibling(f"b{number}").up().run("stop")
        if number % 20 == 0:
            box.run("snapshot", "save", f"old{number}")
    return box


def time_command(bench: Bench, box: Box, command: str, stage: str) -> float:
    work: list[Callable[[], None]] = []

    def before() -> None:
        number = next(numbers)
        if stage:
            box.run(*stage.format(n=number).split())
        work.append(bench.command(box, box.argv(*command.format(n=number).split())))

    seconds = bench.time(lambda: work[-1](), 3, before)
    for each in box.host.rpc("list")["boxes"]:
        if each["name"].startswith("f"):
            box.sibling(each["name"]).destroy()
    return seconds


def status_beside_busy_box(bench: Bench) -> None:
    quiet, busy = bench.host.project("bwrap").up(), bench.host.project(config="vm.memorySize = 1152;")
    status = bench.command(quiet, quiet.argv("status"))
    for doing, words in (("builds and boots", ["up"]), ("saves", ["snapshot", "save", "s"])):
        times = []
        with busy.popen(*words, stderr=subprocess.DEVNULL) as client:
            while client.poll() is None:
                times.append(bench.time(status, 1) * 1000)
                time.sleep(0.01)
        if client.returncode:
            raise RuntimeError(f"{words} failed")
        for name, value in (
            ("median", statistics.median(times)),
            ("99%", sorted(times)[len(times) * 99 // 100]),
        ):
            bench.at_most(f"status while another box {doing}, {name}", value, 10, "ms")
    busy.destroy()


def run(bench: Bench) -> None:
    status_beside_busy_box(bench)
    for backend in ("bwrap", "vm"):
        times = []
        for scale in (1, 10 if bench.quick else 100):
            with spare_cache() as cache, bench.area(cache):
                box = make_setting(bench, backend, scale)
                times.append([time_command(bench, box, *row) for row in COMMANDS])
        for (command, stage), small, large in zip(COMMANDS, *times):
            name = "status, starting the daemon" if stage == "daemon stop" else command
            bench.faster(f"{backend}: {name.replace('{n}', '')}", large, "small", small, by=None)
