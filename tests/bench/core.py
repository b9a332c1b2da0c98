"""Commands, bulk data, the boot and the idle daemon."""

import os
import platform
import re
import subprocess
import time
from pathlib import Path

from bench.runner import Bench
from harness import CACHE, Box

IDLE_SECONDS = 10


def commands(bench: Bench, box: Box, shared_ssh: list[str]) -> None:
    ours = bench.time(bench.command(box, box.argv("exec", "--", "true")), 300)
    shared = bench.time(bench.command(box, [*shared_ssh, "true"]), 100)
    new = bench.time(bench.command(box, [*bench.ssh(box), "true"]), 9)
    bench.faster("exec -- true", ours, "ssh, ControlMaster", shared, by=4)
    bench.faster("exec -- true", ours, "a new ssh", new, by=30)

    up = bench.time(bench.command(box, box.argv("up")), 60)
    version = bench.time(bench.command(box, box.argv("--version")), 60)
    bench.within("up, running and unchanged", up, "agentbox --version", version, factor=3, plus=0.010)


def bulk(bench: Bench, box: Box, shared_ssh: list[str]) -> None:
    size = 64 if bench.quick else 256
    data = bench.host.root / "bulk"
    data.write_bytes(os.urandom(size << 20))
    bench.command(box, box.argv("exec", "-c", "cat >/dev/shm/bulk"), stdin=data)()
    for way, text, stdin in (("in", "cat >/dev/null", data), ("out", "cat /dev/shm/bulk", os.devnull)):
        ours = bench.time(bench.command(box, box.argv("exec", "-c", text), stdin), 5)
        theirs = bench.time(bench.command(box, [*shared_ssh, text], stdin), 3)
        bench.faster(f"{size} MiB through cat, {way}", ours, "ssh, ControlMaster", theirs, by=20)
    box.exec("rm", "/dev/shm/bulk")


def wake_ups(pid: int) -> int:
    status = "".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    return sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", status)))


def idle(bench: Bench) -> None:
    pid = bench.host.daemon_pid()
    time.sleep(IDLE_SECONDS)  # the timers of the last command run out
    before = wake_ups(pid)
    time.sleep(IDLE_SECONDS)
    bench.at_most(f"idle daemon with one box: wake-ups in {IDLE_SECONDS} s", wake_ups(pid) - before, 0)
    bench.at_most("idle daemon with one box: resident", bench.host.resident() / 2**20, 30, "MiB")


def boot_stock(bench: Bench, image: Path) -> None:
    """Bare QEMU with the box's CPU, cores and memory, until the guest's first command has printed."""
    arm, kvm = platform.machine() == "aarch64", bench.accelerator == "KVM"
    cpu = "host" if kvm else "cortex-a57" if arm else "Nehalem"
    argv = [
        f"qemu-system-{platform.machine()}", "-nodefaults", "-display", "none", "-no-reboot",
        "-machine", "virt,gic-version=max" if arm else "q35", "-accel", bench.accelerator.lower(),
        "-cpu", cpu, "-smp", "2", "-m", "1024", "-serial", "stdio", "-kernel", "kernel", "-initrd", "initrd",
        "-append", f"console={'ttyAMA0' if arm else 'ttyS0'} root=/dev/vda quiet panic=-1",
        "-drive", "file=root.qcow2,if=virtio,snapshot=on",
    ]
    with subprocess.Popen(argv, cwd=image, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as qemu:
        try:
            if not any(b"first-command" in line for line in qemu.stdout or ()):
                raise RuntimeError("the stock Debian did not boot")
        finally:
            qemu.kill()


def boot(bench: Bench, box: Box) -> None:
    image = CACHE / "agentbox/bench/stock-debian"
    if not image.exists():
        subprocess.run([Path(__file__).with_name("stock-debian.sh"), image], check=True, stdout=2)
    ours = bench.time(bench.command(box, box.argv("exec", "--", "true")), 3, before=lambda: box.run("stop"))
    box.run("stop")
    theirs = bench.time(lambda: boot_stock(bench, image), 3)
    for measure, factor in (("cold boot to first command", 2), ("the same, against the higher aim", 4)):
        bench.faster(measure, ours, "stock initrd and units, bare QEMU", theirs, by=factor)


def run(bench: Bench) -> None:
    box = bench.host.project().up()
    box.exec("true")
    idle(bench)
    with bench.ssh_master(box) as shared_ssh:
        commands(bench, box, shared_ssh)
        bulk(bench, box, shared_ssh)
    boot(bench, box)
