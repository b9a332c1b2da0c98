"""Kills, and a full disk, in the middle of operations.

AGENTBOX_CRASH_ROUNDS and AGENTBOX_CRASH_SEED vary the kills."""
import json
import os
import random
import subprocess
import time

import pytest
from accounts import ordinary_host
from harness import Host, end_process

# Each with a command that sets the stage, and the seconds over which a kill is spread.
OPERATIONS = [
    (["snapshot", "save", "{n}"], None, 1.5),
    (["suspend"], None, 1.5),
    (["fork", "{n}"], None, 2.5),
    (["up"], ["suspend"], 1.2),
    (["pull"], None, 0.1),
    (["--box", "{n}", "destroy", "--force"], ["fork", "{n}"], 0.3),
    (["stop"], None, 1.0),
    (["up"], ["stop"], 4.0),
]


def check_chain(host, top, *options):
    chain = json.loads(host.command("qemu-img", "info", "-U", "--backing-chain", "--output=json", top).stdout)
    for layer in chain[1:-1] if options else chain[:-1]:
        done = host.command("qemu-img", "check", *options, "--output=json", layer["filename"], check=False)
        assert done.returncode == 0, done.stdout + done.stderr


def check_running(box):
    """The box is the only one, and nothing else is left: no VM, port or folder."""
    host, status = box.host, box.status()
    assert host.processes_named("qemu-system") == [status["pid"]]
    assert os.listdir(host.state / "boxes") == [status["id"]]
    owner = f"pid={host.daemon_pid()},"
    listeners = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True).stdout.splitlines()
    assert [line.split()[3] for line in listeners if owner in line] == [f"127.0.0.1:{status['sshPort']}"]
    check_chain(host, status["disk"], "-U")


def check_stopped(box):
    """The whole chain is sound, and every file in the store belongs to some record."""
    host = box.host
    box.run("stop")
    check_chain(host, box.status()["disk"])
    host.run("snapshot", "save", "last", cwd=box.path)
    host.run("snapshot", "rm", "last", cwd=box.path)
    records = "".join(path.read_text() for path in host.state.rglob("*.json"))
    assert [path.name for path in (host.state / "store").iterdir() if path.stem not in records] == []
    assert host.processes_named("qemu") == []


@pytest.fixture(params=["embedded", "session"])
def crashing_host(request, vm):
    """Root's libvirt is part of agentboxd; a user's is a daemon of its own, and so one more victim."""
    if request.param == "embedded" and os.geteuid() != 0:
        pytest.skip("only root uses libvirt's embedded driver")
    with Host() if request.param == "embedded" else ordinary_host() as host:
        host.victims = ["daemon", "qemu", "client", "daemon" if request.param == "embedded" else "libvirt"]
        host.chance = random.Random(f"{os.environ.get('AGENTBOX_CRASH_SEED', 1)} {request.param}")
        yield host


def kill_during(box, words, spread):
    host = box.host
    victim, daemon = host.chance.choice(host.victims), host.daemon_pid()
    with box.popen(*words, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as client:
        time.sleep(host.chance.uniform(0, spread))
        pids = {
            "daemon": lambda: [daemon],
            "client": lambda: [client.pid],
            "qemu": lambda: host.processes_named("qemu-system"),
            "libvirt": lambda: host.processes_named("libvirtd", "virtqemud"),
        }[victim]()
        print(words, victim, pids, "under way" if client.poll() is None else "over")
        if pids:
            end_process(host.chance.choice(pids))


def test_kills_at_random_moments(crashing_host):
    host = crashing_host
    box, expected = host.project(files={"ledger": ""}), ""
    plan = []
    for number in range(int(os.environ.get("AGENTBOX_CRASH_ROUNDS", 4))):
        box.sh(f"echo {number} | tee -a ledger >> ~/ledger; sync")
        expected += f"{number}\n"
        plan = plan or host.chance.sample(OPERATIONS, len(OPERATIONS))
        words, stage, spread = plan.pop()
        if stage:
            box.run(*(word.format(n=f"n{number}") for word in stage))
        kill_during(box, [word.format(n=f"n{number}") for word in words], spread)
        for status in host.json("list")["boxes"]:
            each = box.sibling(status["name"])
            if each.name == "default" or words[0] == "fork":
                assert each.sh("cat ledger ~/ledger") == 2 * expected
            if each.name != "default":
                each.run("destroy", "--force", check=False)
        for snapshot in box.json("snapshot", "list")["snapshots"]:
            box.run("snapshot", "restore", snapshot["name"])
            assert box.sh("cat ~/ledger") == expected
            for each in box.json("snapshot", "list")["snapshots"]:
                box.run("snapshot", "rm", each["name"])
        check_running(box)
    box.run("pull")
    assert (box.path / "ledger").read_text() == expected
    assert sorted(os.listdir(box.path)) == [".agentbox", "ledger"]
    check_stopped(box)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small file system")
def test_a_full_disk_loses_nothing(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2G", "small", tmp_path]).returncode:
        pytest.skip("cannot mount a tmpfs")
    try:
        with Host(env={"XDG_STATE_HOME": str(tmp_path)}) as host:
            host.state = tmp_path / "agentbox"
            box = host.project()
            box.sh("echo before > ~/file; sync")
            box.run("snapshot", "save", "whole")
            space = os.statvfs(tmp_path)
            subprocess.run(
                ["fallocate", "-l", str(space.f_bavail * space.f_frsize - (20 << 20)), tmp_path / "ballast"]
            )
            for words in (
                ["snapshot", "save", "s"],
                ["suspend"],
                ["fork", "f"],
                ["snapshot", "restore", "whole"],
            ):
                assert "No space left" in box.run(*words, check=1).stderr
                assert box.sh("cat ~/file") == "before\n"
            assert [each["name"] for each in box.json("snapshot", "list")["snapshots"]] == ["whole"]

            with box.popen(
                "exec", "-c", "yes | head -c 40M > ~/big && sync ~/big", stderr=subprocess.PIPE
            ) as writer:
                time.sleep(3)
                assert writer.poll() is None
                (tmp_path / "ballast").unlink()
                assert b"is full" in writer.communicate(timeout=120)[1] and writer.returncode == 0
            check_stopped(box)
    finally:
        subprocess.run(["umount", "-l", tmp_path])
