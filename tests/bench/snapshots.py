"""Waking, forking, templates and snapshots, each up to the first command's result."""

import contextlib
import itertools
import json
import os
import platform
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Callable, Iterator
from xml.sax.saxutils import escape

from bench.runner import Bench
from harness import Box

DOMAIN = """<domain type="{type}"><name>peer</name><memory unit="MiB">{memoryMiB}</memory><vcpu>{cores}</vcpu>
<os><type machine="{machine}">hvm</type><kernel>{store}/{kernel}</kernel><initrd>{store}/{initrd}</initrd>
<cmdline>{cmdline}</cmdline></os>{cpu}<devices>
<disk type="file"><driver type="qcow2"/><source file="{top}"/><target dev="vda" bus="virtio"/></disk>
<disk type="file"><driver type="raw"/><source file="{store}/{helper}"/>
<target dev="vdb" bus="virtio"/><readonly/></disk>
<channel type="null"><target type="virtio" name="org.agentbox.0"/></channel><serial type="null"/>
<controller type="usb" model="none"/><memballoon model="virtio" freePageReporting="on"/></devices></domain>"""
names = (f"box{number}" for number in itertools.count())


@contextlib.contextmanager
def virsh(folder: Path) -> Iterator[Callable[[str], None]]:
    """One virsh with a driver of its own, so that neither its start nor a connection is timed."""
    (folder / "etc").mkdir()
    (folder / "etc/qemu.conf").write_text(
        f'user = "+{os.getuid()}"\ngroup = "+{os.getgid()}"\ndynamic_ownership = 0\nremember_owner = 0\n'
        'security_driver = "none"\nnamespaces = []\ncgroup_controllers = []\nstdio_handler = "file"\n'
    )
    argv = ["virsh", "-q", "-c", f"qemu:///embed?root={folder}"]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as shell:

        def command(line: str) -> None:
            assert shell.stdin and shell.stdout
            print(line, "uri", sep="\n", file=shell.stdin, flush=True)
            for answer in shell.stdout:
                if answer.startswith("error:") and not line.startswith("destroy"):
                    raise RuntimeError(f"virsh {line}: {answer}")
                if answer.startswith("qemu:"):
                    return

        try:
            yield command
        finally:
            command("destroy peer")


def time_virsh(bench: Bench, box: Box, boot_time: float) -> tuple[float, float]:
    """`virsh save` and `virsh restore` of the stopped box's own disk, kernel and size."""
    store = box.host.state / "store"
    disk = json.loads((box.host.state / "boxes" / box.status()["id"] / "box.json").read_text())["disk"]
    machine, kvm = disk["machine"], disk["machine"]["accel"] == "kvm"
    x86 = platform.machine() == "x86_64"
    cpu = (
        '<cpu mode="host-passthrough"/>'
        if kvm
        else f"<cpu><model>{'Nehalem' if x86 else 'cortex-a57'}</model></cpu>"
    )
    with tempfile.TemporaryDirectory() as name, virsh(Path(name)) as command:
        top, xml = Path(name, "top.qcow2"), Path(name, "peer.xml")
        subprocess.run(
            ["qemu-img", "create", "-qf", "qcow2", "-F", "qcow2", "-b", box.status()["disk"], top], check=True
        )
        xml.write_text(
            DOMAIN.format_map(
                machine
                | {
                    "type": "kvm" if kvm else "qemu",
                    "machine": machine["type"],
                    "store": escape(str(store)),
                    "top": top,
                    "cpu": cpu + ("<features><acpi/></features>" if x86 else ""),
                }
            )
        )
        command(f"create {xml}")
        time.sleep(3 * boot_time)
        saves, restores = [], []
        # Each to a file of its own, as our snapshots are.
        for memory in (f"{name}/memory{number}" for number in range(1 if bench.quick else 5)):
            saves.append(bench.time(lambda: command(f"save peer {memory}"), 1))
            restores.append(bench.time(lambda: command(f"restore {memory}"), 1))
        return sorted(saves)[len(saves) // 2], sorted(restores)[len(restores) // 2]


def time_new_box(bench: Bench, parent: Box, how: str) -> tuple[float, int]:
    """The time to a new box's first result, and the disk that it took."""
    store = parent.host.state / "store"
    made: list[Box] = []
    sizes: list[int] = []

    def used() -> int:
        return sum(path.lstat().st_blocks * 512 for path in store.iterdir())

    def prepare() -> None:
        if made:
            sizes[-1] = used() - sizes[-1]
            made[-1].destroy()
        made.append(parent.sibling(next(names)))
        sizes.append(used())

    def work() -> None:
        box = made[-1]
        bench.command(box, parent.argv("fork", box.name) if how == "fork" else box.argv("up"))()
        bench.command(box, box.argv("exec", "--", "true"))()

    seconds = bench.time(work, 5, before=prepare)
    size = used() - sizes[-1]
    made[-1].destroy()
    return seconds, size


def fork_against_data(bench: Bench, box: Box) -> None:
    results = []
    for mebibytes in (10, 512 if bench.quick else 5120):
        # Past the page cache, which is memory and would be saved as such.
        box.sh(
            "head -c 10M /dev/urandom >/dev/shm/seed;"
            f"for _ in $(seq {mebibytes // 10}); do cat /dev/shm/seed; done |"
            "dd of=$HOME/data bs=4M iflag=fullblock oflag=direct conv=fsync status=none; rm /dev/shm/seed"
        )
        results.append((mebibytes, *time_new_box(bench, box, "fork")))
    (_, small_time, small_size), (mebibytes, large_time, large_size) = results
    bench.within(f"fork with {mebibytes} MiB of data", large_time, "with 10 MiB", small_time, factor=1.25)
    bench.at_most(
        f"disk for that fork ({small_size / 2**20:.1f} MiB with 10 MiB)", large_size / 2**20, 10, "MiB"
    )


def ten_suspended(bench: Bench, box: Box) -> None:
    boxes = [box, *(box.sibling(next(names)) for _ in range(9))]
    for each in boxes:
        each.up().run("suspend")
    time.sleep(2)
    running = [pid for pid in bench.host.processes() if "qemu" in Path(f"/proc/{pid}/comm").read_text()]
    bench.at_most("ten suspended boxes: QEMU processes", len(running), 0)
    bench.at_most("ten suspended boxes: daemon resident", bench.host.resident() / 2**20, 30, "MiB")


def run(bench: Bench) -> None:
    box = bench.host.project().up()
    first_command = bench.command(box, box.argv("exec", "--", "true"))
    first_command()
    starts = {
        "new box from a template": time_new_box(bench, box, "up")[0],
        "fork": time_new_box(bench, box, "fork")[0],
        "wake from suspend": bench.time(first_command, 5, before=lambda: box.run("suspend")),
    }
    save = bench.time(lambda: bench.command(box, box.argv("snapshot", "save", next(names)))(), 5)
    boot = bench.time(first_command, 3, before=lambda: box.run("stop"))
    box.run("stop")
    virsh_save, virsh_restore = time_virsh(bench, box, boot)
    for measure, seconds in starts.items():
        bench.faster(measure, seconds, "our cold boot", boot, by=10)
        bench.within(measure, seconds, "virsh restore", virsh_restore, factor=2)
    bench.faster("snapshot save", save, "virsh save", virsh_save, by=2)
    fork_against_data(bench, box)
    ten_suspended(bench, box)
