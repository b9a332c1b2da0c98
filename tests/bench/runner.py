"""What an area is given: the table, a clock, and a daemon of its own."""

import contextlib
import os
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Optional, Sequence

from bench.table import Table
from harness import CACHE, Box, Host


class Bench(Table):
    def __init__(self, quick: bool) -> None:
        super().__init__()
        self.quick = quick
        self.accelerator = "unknown"
        self.host: Host

    @contextlib.contextmanager
    def area(self, cache: Path = CACHE) -> Iterator[None]:
        """Each area has its own host, whose boxes and daemon end with it."""
        with Host(cache=cache) as self.host:
            kvm = next(check for check in self.host.rpc("doctor")["checks"] if check["name"] == "kvm")
            self.accelerator = "KVM" if kvm["status"] == "ok" else "TCG"
            yield

    def time(
        self, work: Callable[[], object], runs: int = 10, before: Optional[Callable[[], object]] = None
    ) -> float:
        """The median of `runs` runs (a third of them if quick), in seconds. `before` runs untimed."""
        times = []
        for _ in range(max(1, runs // 3) if self.quick else runs):
            if before:
                before()
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def command(self, box: Box, argv: Sequence[object], stdin: object = os.devnull) -> Callable[[], None]:
        """Work for time(): a whole process in the box's project folder, which reads the file `stdin`.

        It has no pipes and no time-out, because Python's handling of those would be timed too."""
        words, errors = [str(word) for word in argv], box.host.root / "stderr"
        options: dict[str, Any] = {"cwd": box.path, "env": box.host.env, "stdout": subprocess.DEVNULL}

        def work() -> None:
            with open(str(stdin), "rb") as source, errors.open("wb") as sink:
                status = subprocess.run(words, stdin=source, stderr=sink, **options).returncode
            if status:
                raise RuntimeError(f"{words} exited with {status}\n{errors.read_text(errors='replace')}")

        return work

    def ssh(self, box: Box, *options: str) -> list[str]:
        """The argv of plain OpenSSH into the box; append the command."""
        text = box.run("ssh-config").stdout
        name = next(line.split()[1] for line in text.splitlines() if line.startswith("Host "))
        config = box.host.root / f"ssh-{name}"
        config.write_text(text)
        return ["ssh", "-F", str(config), *options, name]

    @contextlib.contextmanager
    def ssh_master(self, box: Box) -> Iterator[list[str]]:
        """The same over one shared connection (ControlMaster)."""
        control = ("-S", str(box.host.root / "ssh-master"))
        self.command(box, self.ssh(box, *control, "-MNf"))()
        try:
            yield self.ssh(box, *control)
        finally:
            box.host.command(*self.ssh(box, *control, "-O", "exit"), check=False)
