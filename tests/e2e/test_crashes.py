"""Kills, and a full disk, in the middle of operations.

AGENTBOX_CRASH_ROUNDS and AGENTBOX_CRASH_SEED vary the kills."""
import json
import os
import random
import subprocess
import time
from pathlib import Path

import pytest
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


def check_disks(box):
    """Every box's chain is sound, and every file in the store belongs to some record."""
    host = box.host
    for status in host.json("list")["boxes"]:
        box.sibling(status["name"]).run("stop", "--force")
        done = host.command("qemu-img", "check", "--output=json", status["disk"], check=False)
        # A killed QEMU may leak clusters, which costs space alone.
        assert done.returncode in (0, 3) and not json.loads(done.stdout).get("corruptions"), done.stdout
    host.run("snapshot", "save", "last", cwd=box.path)
    host.run("snapshot", "rm", "last", cwd=box.path)
    records = "".join(path.read_text() for path in host.state.rglob("*.json"))
    assert [path.name for path in (host.state / "store").iterdir() if path.stem not in records] == []
    assert [pid for pid in host.processes() if "qemu" in Path(f"/proc/{pid}/comm").read_text()] == []


def test_kills_at_random_moments(own_host):
    seed, rounds = int(os.environ.get("AGENTBOX_CRASH_SEED", 1)), int(
        os.environ.get("AGENTBOX_CRASH_ROUNDS", 6)
    )
    chance = random.Random(seed)
    box, expected = own_host.project(files={"ledger": ""}), ""
    for number in range(rounds):
        box.sh(f"echo {number} | tee -a ledger >> ~/ledger; sync")
        expected += f"{number}\n"
        words, stage, spread = OPERATIONS[number % len(OPERATIONS)]
        name = f"n{number}"
        if stage:
            box.run(*(word.format(n=name) for word in stage))
        victim, daemon = chance.choice(["daemon", "daemon", "qemu", "client"]), own_host.daemon_pid()
        print(number, words, victim)
        with box.popen(*(word.format(n=name) for word in words), stderr=subprocess.DEVNULL) as client:
            time.sleep(chance.uniform(0, spread))
            pid = {"daemon": daemon, "client": client.pid}.get(victim) or box.rpc("status")["pid"]
            if pid:
                end_process(pid)
        for status in own_host.rpc("list")["boxes"]:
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
    box.run("pull")
    assert (box.path / "ledger").read_text() == expected
    check_disks(box)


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
            check_disks(box)
    finally:
        subprocess.run(["umount", "-l", tmp_path])
