"""The domains of hosts that the tests may lack (KVM, the other architecture), judged by libvirt itself."""
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BUILD

ARCHITECTURES = ["x86_64", "aarch64"]
MACHINE = {"cores": 4, "memoryMiB": 512, "cmdline": "quiet", "helper": "helper", "kernel": "kernel"}
MACHINE |= {"initrd": "initrd", "storeImage": "erofs", "bulkDisk": True}


@pytest.fixture(scope="module")
def folder():
    """A store with a blank disk, and the root of an embedded libvirt. Short, because sockets lie in it."""
    with tempfile.TemporaryDirectory(prefix="abt-") as name:
        path = Path(name)
        for child in ("store", "etc"):
            (path / child).mkdir()
        for layer in ("top.qcow2", "saved.memory"):
            subprocess.run(["qemu-img", "create", "-qf", "qcow2", path / "store" / layer, "1G"], check=True)
        for part in ("helper", "initrd", "erofs"):
            (path / "store" / part).write_bytes(bytes(4096))
        # Just enough of a header for QEMU to load it.
        (path / "store/kernel").write_bytes((bytes(0x202) + b"HdrS\x02\x02").ljust(8192, b"\0"))
        (path / "0123456789ab.bulk").write_bytes(bytes(2 << 20))
        (path / "etc/qemu.conf").write_text(
            f'user = "+{os.geteuid()}"\ngroup = "+{os.getegid()}"\nsecurity_driver = "none"\n'
            'namespaces = []\ncgroup_controllers = []\nstdio_handler = "file"\n'
        )
        yield path


def print_domain(folder, architecture, accel, **disk):
    record = {
        "disk": {"layers": ["top.qcow2"], "machine": MACHINE | {"accel": accel, "bulkMemory": accel == "tcg"}}
        | disk
    }
    argv = [BUILD / "tests/unit/print-domain", architecture, folder, json.dumps(record)]
    return subprocess.run(argv, capture_output=True, text=True)


def write_domain(folder, *arguments, **disk):
    printed = print_domain(folder, *arguments, **disk)
    assert printed.returncode == 0, printed.stderr
    (folder / "domain.xml").write_text(printed.stdout)
    return folder / "domain.xml"


def virsh(uri, *arguments):
    return subprocess.run(["virsh", "-q", "-c", uri, *arguments], capture_output=True, text=True)


def skip_unless_possible(architecture, accel):
    if not shutil.which(f"qemu-system-{architecture}"):
        pytest.skip(f"qemu-system-{architecture} is not installed")
    if accel == "kvm" and (
        architecture != os.uname().machine or not os.access("/dev/kvm", os.R_OK | os.W_OK)
    ):
        pytest.skip(f"libvirt takes a KVM domain only on an {architecture} host with /dev/kvm")


def validate(path):
    return subprocess.run(["virt-xml-validate", path, "domain"], capture_output=True, text=True)


@pytest.mark.parametrize("disk", [{}, {"memory": "saved.memory"}], ids=["cold", "warm"])
@pytest.mark.parametrize("accel", ["kvm", "tcg"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_domain_fits_libvirts_schema(folder, architecture, accel, disk):
    path = write_domain(folder, architecture, accel, **disk)
    verdict = validate(path)
    assert verdict.returncode == 0, verdict.stderr
    path.write_text(path.read_text().replace("<serial>", "<cereal/><serial>"))
    assert validate(path).returncode != 0


@pytest.mark.parametrize(
    "architecture, accel, cpu",
    [("x86_64", "kvm", "host"), ("aarch64", "kvm", "host"), ("aarch64", "tcg", "cortex-a57")],
)
def test_libvirt_makes_the_right_qemu_command_of_it(folder, architecture, accel, cpu):
    skip_unless_possible(architecture, accel)
    path = write_domain(folder, architecture, accel)
    translated = virsh(f"qemu:///embed?root={folder}", "domxml-to-native", "qemu-argv", path)
    assert translated.returncode == 0, translated.stderr
    words = shlex.split(translated.stdout)

    def values(option):
        return [words[index + 1] for index, word in enumerate(words) if word == option]

    assert values("-accel") == [accel] and values("-cpu")[0].split(",")[0] == cpu
    assert values("-smp")[0].startswith("4,") and "-nodefaults" in words and not values("-netdev")
    if architecture == "aarch64" and accel == "tcg":
        assert "gic-version=3" in values("-machine")[0]
    assert any("ivshmem" in text for text in values("-device")) == (accel == "tcg")
    devices = [json.loads(text) for text in values("-device") if "ivshmem" not in text]
    disks = [(device["serial"], device["addr"]) for device in devices if device["driver"] == "virtio-blk-pci"]
    assert disks == [("root", "0x3"), ("agentbox", "0x4"), ("store", "0x5"), ("bulk", "0x9")]
    assert any(device.get("name") == "org.agentbox.0" for device in devices)


@pytest.mark.parametrize("architecture, accel", [("x86_64", "kvm"), ("aarch64", "tcg")])
def test_qemu_accepts_it(folder, architecture, accel):
    """Paused, so it needs neither a real kernel nor a KVM that can run one."""
    skip_unless_possible(architecture, accel)
    path = write_domain(folder, architecture, accel)
    commands = f"create --paused {path}; domstate agentbox-0123456789ab; destroy agentbox-0123456789ab"
    done = virsh(f"qemu:///embed?root={folder}", commands)
    assert "paused" in done.stdout, done.stderr


def test_another_architecture_is_refused(folder):
    assert "x86_64 and aarch64 hosts only" in print_domain(folder, "riscv64", "tcg").stderr
