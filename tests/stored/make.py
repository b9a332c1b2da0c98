"""Stores this release's boxes as tests/stored/VERSION.tar.xz. Run it for each release that changes a format:

    PYTHONPATH=tests python3 tests/stored/make.py

The sandbox is whole. The VM's records are real; its layers are replaced by small ones of the same names, each
with a mark of its own, and it has no kernel or saved memory. The keys in the records are made for the
occasion."""
import json
import tarfile
from pathlib import Path

from harness import Host


def make_sandbox(host):
    files = {"synced": "one\n", "edited": "one\n", "merged": "1\n2\n3\n4\n5\n"}
    box = host.project("bwrap", files=files, name="sandbox", git=True)
    box.sh("echo first > ~/note")
    box.run("snapshot", "save", "first")
    box.sh(
        "echo second > ~/note; echo two >> edited; git commit -qm 'In the box' edited; sed -i s/1/one/ merged"
    )
    box.run("net", "allow", "example.test")
    box.run("secret", "set", "TOKEN", "--host", "example.test", input="stored value")
    box.run("stop")
    return box


def make_vm(host):
    box = host.project(name="vm").up()
    box.run("snapshot", "save", "running")
    box.run("stop")
    box.run("snapshot", "save", "stopped")
    return box


def shrink_vm(host, folder):
    disk = json.loads((folder / "box.json").read_text())["disk"]
    store, below = host.state / "store", []
    for path in store.iterdir():
        path.unlink()
    for number, layer in enumerate(disk["layers"], 1):
        host.command("qemu-img", "create", "-f", "qcow2", *below, layer, f"{disk['sizeMiB']}M", cwd=store)
        host.command("qemu-io", "-c", f"write -P {number} 0 512", layer, cwd=store)
        below = ["-F", "qcow2", "-b", layer]
    for path in [*folder.glob("ssh_*"), folder / "known_hosts"]:
        path.unlink()
    for path in folder.rglob("*.json"):
        record = json.loads(path.read_text())
        record["disk"] |= {"mirrors": [], "npmRegistries": []}
        path.write_text(json.dumps(record))


def leave_out(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return None if entry.name.endswith((".sample", "box.log", ".pem", ".key")) else entry


def main():
    with Host() as host:
        sandbox, vm = make_sandbox(host), make_vm(host)
        folder = host.state / "boxes" / vm.status()["id"]
        version = host.json("daemon", "status")["version"]
        host.run("daemon", "stop")
        shrink_vm(host, folder)
        with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz"), "w:xz") as archive:
            for path in (host.state / "boxes", host.state / "store"):
                archive.add(path, f"state/{path.name}", filter=leave_out)
            for box in (sandbox, vm):
                archive.add(box.path, box.path.name, filter=leave_out)


main()
