"""Suspend, snapshots, forks, templates and gc."""
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from harness import Host, RpcError, end_process, spare_cache, wait_until

# Counts its connections in memory alone.
COUNTER = """perl -MIO::Socket::INET -e '
    $s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:7000", Listen => 5) or die;
    exit if fork; while ($c = $s->accept) { print $c ++$n, "\\n"; close $c }' >/dev/null 2>&1"""
IDENTITY = "hostname; cat /etc/machine-id; sha1sum /run/agentbox/ssh/*; head -c 16 /dev/urandom | base64"


def count(box):
    return int(box.sh("cat </dev/tcp/127.0.0.1/7000"))


def clock_error(box):
    before, guest, after = time.time(), float(box.sh("date +%s.%N")), time.time()
    return max(before - guest, guest - after, 0)


def record(box):
    return json.loads((box.host.state / "boxes" / box.status()["id"] / "box.json").read_text())


def test_a_wrecked_box_is_restored_and_its_forks_diverge(project):
    box = project(files={"file": "one\n"}, git=True)
    box.sh(COUNTER)
    assert [count(box), count(box)] == [1, 2]
    box.sh("date -s '1 hour ago'", root=True)
    assert box.json("snapshot", "save", "good")["memory"]
    assert count(box) == 3 and clock_error(box) < 2
    box.run("exec", "--root", "-c", "rm -rf --no-preserve-root / 2>/dev/null", check=False)
    assert box.exec("ls", check=False).returncode != 0

    box.write("file", "two\n")
    assert box.json("snapshot", "restore", "good")["replaced"] == "before-restore-1"
    assert count(box) == 3 and clock_error(box) < 2
    assert box.sh("cat file") == "two\n"
    box.run("pull")
    assert (box.path / "file").read_text() == "two\n"

    box.run("fork", "a")
    box.run("fork", "b", "--snapshot", "good")
    box.sibling("a").run("fork", "c")
    forks = [box.sibling(name) for name in "abc"]
    identities = [line for each in [box, *forks] for line in each.sh(IDENTITY, root=True).splitlines()]
    assert len(set(identities)) == len(identities) == 4 * 5
    assert len({each.status()["sshPort"] for each in [box, *forks]}) == 4

    box.run("destroy", "--force")
    for fork in forks:
        fork.sh(f"echo {fork.name} >> file")
    assert [count(fork) for fork in forks + forks[:1]] == [4, 3, 4, 5]
    assert [fork.sh("cat file") for fork in forks] == ["two\na\n", "two\nb\n", "two\nc\n"]
    forks[2].run("restart")
    assert forks[2].sh("cat file") == "two\nc\n"


def test_a_transfer_goes_on_through_a_fork_and_the_twin_can_make_its_own(project):
    box = project()
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as source:
        with box.popen("exec", "--", "cat", stdin=source.stdout, stdout=subprocess.PIPE) as client:
            block = b"y\n" * (1 << 20)
            assert client.stdout.read(len(block)) == block
            with box.popen("fork", "twin", stderr=subprocess.DEVNULL) as fork:
                while fork.poll() is None:
                    assert client.stdout.read(len(block)) == block
            assert client.stdout.read(len(block)) == block and fork.returncode == 0
    data = os.urandom(8 << 20)
    assert box.sibling("twin").exec("cat", input=data, text=False).stdout == data


def test_a_vm_whose_disk_libvirt_lost_track_of_boots_again(own_host):
    box = own_host.project()
    box.sh("echo written > ~/file; sync")
    status, run = box.status(), Path(own_host.json("daemon", "status")["run"])
    own_host.run("daemon", "stop")
    # As libvirt leaves it when it dies while it changes layers: paused, with a file that only QEMU knows.
    stray = own_host.root / "stray.qcow2"
    stray.write_bytes(bytes(512))
    add = json.dumps({"driver": "file", "node-name": "stray", "filename": str(stray)})
    uri = f"qemu:///embed?root={run}/libvirt" if (run / "libvirt").exists() else "qemu:///session"
    name = f"agentbox-{status['id']}"
    own_host.command("virsh", "-c", uri, "suspend", name)
    own_host.command("virsh", "-c", uri, "qemu-monitor-command", name, "blockdev-add", add)
    (run / f"{status['id']}.paused").touch()
    assert box.sh("cat ~/file") == "written\n" and box.status()["pid"] != status["pid"]
    assert "lost track" in box.run("logs").stdout


def test_snapshots_of_files(project, backend):
    box = project(backend)
    box.sh("echo first > ~/file")
    box.run("stop")
    assert not box.json("snapshot", "save", "first")["memory"]
    box.sh("echo second > ~/file")
    box.run("snapshot", "restore", "first")
    assert box.sh("cat ~/file") == "first\n"
    box.run("snapshot", "restore", "before-restore-1")
    assert box.sh("cat ~/file") == "second\n"
    box.run("fork", "copy")
    assert box.sibling("copy").sh("cat ~/file") == "second\n"

    assert "already" in box.run("snapshot", "save", "first", check=1).stderr
    assert "already" in box.run("fork", "copy", check=1).stderr
    assert "no snapshot" in box.run("snapshot", "restore", "third", check=1).stderr
    assert "no snapshot" in box.run("fork", "other", "--snapshot", "third", check=1).stderr
    with pytest.raises(RpcError):
        box.sibling("other").rpc("status")
    for name in ["../x", "", ".hidden", "a b"]:
        for verb in ["save", "restore", "rm"]:
            assert "cannot name a snapshot" in box.run("snapshot", verb, name, check=2).stderr
    box.run("snapshot", "rm", "first")
    assert [each["name"] for each in box.json("snapshot", "list")["snapshots"]] == [
        "before-restore-1",
        "before-restore-2",
    ]
    assert "snapshots may hold work" in box.run("destroy", check=1).stderr
    if backend == "vm":
        box.run("stop", "--force")
        os.unlink(box.status()["disk"])
        assert "--force" in box.run("snapshot", "restore", "before-restore-1", check=1).stderr
    assert box.json("snapshot", "restore", "--force", "before-restore-1")["replaced"] is None
    assert box.sh("cat ~/file") == "second\n"


def test_suspend_costs_nothing_and_anything_wakes_it(project):
    box = project(config="networking.ports = [ 7000 ];")
    box.sh(COUNTER)
    status = box.status()
    box.sh("date -s '1 hour ago'", root=True)
    with box.popen("suspend", stderr=subprocess.PIPE) as client:
        client.stderr.readline()
        box.run("daemon", "stop")
    assert {"state": "suspended", "pid": None, "memoryBytes": 0}.items() <= box.status().items()
    assert count(box) == 1 and clock_error(box) < 2

    for port, answer in [(status["sshPort"], b"SSH-"), (status["ports"][0]["host"], b"2\n")]:
        box.run("suspend")
        with socket.create_connection(("127.0.0.1", port), 120) as connection:
            assert connection.recv(100).startswith(answer)

    box.run("suspend")
    box.run("fork", "twin")
    assert box.status()["state"] == "suspended" and count(box.sibling("twin")) == 3
    memory = box.host.state / "store" / record(box)["disk"]["memory"]
    box.run("stop", "--force")
    wait_until(lambda: not memory.exists())


def test_memory_that_no_longer_loads_falls_back_to_the_disk(project):
    box = project()
    box.sh("echo written > ~/file")
    box.run("suspend")
    memory = box.host.state / "store" / record(box)["disk"]["memory"]
    os.truncate(memory, memory.stat().st_size // 2)
    done = box.run("exec", "-c", "cat ~/file")
    assert done.stdout == "written\n" and "saved memory no longer loads" in done.stderr


def test_only_an_idle_box_is_suspended(project):
    box = project(config="vm.idleSuspendMinutes = 0.025;")

    def stays_awake():
        time.sleep(3.5)
        return box.status()["state"] == "running" and box.status()["pid"] == pid

    box.up()
    with box.popen("exec", "-c", "echo; cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        pid = box.status()["pid"]
        assert stays_awake()
        job = box.run("exec", "--detach", "--", "sleep", "600").stdout.strip()
    assert stays_awake()
    box.sh("yes >/dev/null 2>&1 & echo $! >/tmp/busy")
    box.run("kill", job)
    assert stays_awake()
    box.sh("kill $(cat /tmp/busy)")
    wait_until(lambda: box.status()["state"] == "suspended", 120)


def test_freed_memory_returns_to_the_host(vm):
    vm.sh("head -c 400M /dev/zero >/dev/shm/ballast")
    full = vm.status()["memoryBytes"]
    vm.sh("rm /dev/shm/ballast")
    wait_until(lambda: vm.status()["memoryBytes"] < full - (150 << 20))


def test_a_template_holds_nothing_of_the_box_that_made_it(vm, project):
    box = project()
    assert "Starting from saved memory" in box.run("up").stderr
    assert not set(box.sh(IDENTITY, root=True).splitlines()[1:]) & set(
        vm.sh(IDENTITY, root=True).splitlines()
    )
    assert clock_error(box) < 2 and box.sh("ls") == ""
    template = json.loads(
        (box.host.state / "templates" / record(box)["disk"]["template"] / "template.json").read_text()
    )
    # The copy that the last box loaded, after it was suspended and woken with memory of its own.
    spare = template["disk"]["memory"].replace(".memory", ".spare")
    box.run("suspend")
    box.exec("true")
    for name in [template["disk"]["memory"], spare, template["disk"]["layers"][-1]]:
        content = (box.host.state / "store" / name).read_bytes()
        assert b"test@example.invalid" not in content and b'agentbox/ssh/host_key","text' not in content


@pytest.mark.slow
def test_no_bad_template_is_made_or_kept(own_host):
    def templates():
        return [json.loads(path.read_text())["disk"] for path in own_host.state.glob("templates/*/*.json")]

    box = own_host.project()
    for interrupt in (box.destroy, lambda: end_process(*own_host.processes_named("qemu-system"))):
        with box.popen("up", stderr=subprocess.PIPE, text=True) as client:
            next(line for line in client.stderr if "Saving the booted" in line)
            interrupt()
            client.stderr.read()
        box.destroy()
        assert not templates()

    # Memory that QEMU loads, with a helper in it that knows no greeting.
    box.up().destroy()
    memory = own_host.state / "store" / templates()[0]["memory"]
    memory.write_bytes(memory.read_bytes().replace(b"agentbox-link", b"agentbox-lost"))
    assert "no longer loads: the helper in the box did not answer" in box.run("up").stderr
    assert not templates() and box.sh("echo fine") == "fine\n"


def test_gc_frees_only_what_nothing_uses(vm):
    with spare_cache() as cache, Host(cache=cache) as host:
        box = host.project()
        box.sh("echo kept > ~/file")
        box.run("suspend")
        moved = box.path.rename(box.path.with_name("moved"))
        assert host.json("gc")["orphans"] == [{"name": "default", "project": str(box.path)}]
        moved.rename(box.path)
        assert box.sh("cat ~/file") == "kept\n"

        shutil.rmtree(box.path)
        host.run("-C", box.path, "destroy", "--force")
        assert host.json("gc")["freedBytes"] > 100 << 20
        assert not list((host.state / "store").iterdir()) and not list(cache.rglob("root.qcow2"))
