"""What each release stored opens whole. The archives come from make.py, and never change."""
import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import Box, Host, spare_cache

ROOT_SANDBOX_UID = 65530


@pytest.fixture(
    scope="module", params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name
)
def stored(request):
    """The archive's two boxes, adopted by their projects' new folders."""
    with spare_cache() as cache, Host(cache=cache) as host:
        subprocess.run(["tar", "-xf", request.param], cwd=host.root, check=True)
        host.state.parent.mkdir(parents=True)
        (host.root / "state").rename(host.state)
        if os.geteuid() == 0:
            for files in [
                *host.state.glob("boxes/*/files*/*"),
                *host.state.glob("boxes/*/snapshots/*/files/*"),
            ]:
                subprocess.run(["chown", "-R", f"{ROOT_SANDBOX_UID}:{ROOT_SANDBOX_UID}", files], check=True)
        boxes = {}
        for status in host.json("list")["boxes"]:
            box = boxes[status["backend"]] = Box(
                host, host.root / Path(status["project"]).name, status["backend"]
            )
            box.run("adopt", status["project"])
        yield boxes


def test_the_sandbox(stored):
    box = stored["bwrap"]
    box.write("merged", "1\n2\n3\n4\nfive\n")
    assert box.sh("cat ~/note merged; git log -1 --format=%s") == "second\none\n2\n3\n4\nfive\nIn the box\n"
    box.run("pull")
    assert [(box.path / name).read_text() for name in ("synced", "edited")] == ["one\n", "one\ntwo\n"]
    assert box.git("log", "-1", "--format=%s", "refs/agentbox/default/main") == "In the box\n"
    assert "example.test" in box.run("net", "list").stdout and "TOKEN" in box.run("secret", "list").stdout
    assert "echo first" in box.run("history").stdout
    box.run("snapshot", "restore", "first")
    assert box.sh("cat ~/note") == "first\n"


def test_the_vm(stored):
    box = stored["vm"]

    def holds_mark(number):
        return not box.host.command(
            "qemu-io", "-r", "-c", f"read -P {number} 0 512", box.status()["disk"], check=False
        ).returncode

    layers = len(
        json.loads(
            box.host.command(
                "qemu-img", "info", "--backing-chain", "--output=json", box.status()["disk"]
            ).stdout
        )
    )
    box.run("gc")
    assert box.status()["state"] == "stopped" and str(box.status()["sshPort"]) in box.run("ssh-config").stdout
    snapshots = box.json("snapshot", "list")["snapshots"]
    assert [(each["name"], each["memory"]) for each in snapshots] == [("running", True), ("stopped", False)]
    assert holds_mark(layers) and not holds_mark(layers - 1)
    box.run("snapshot", "restore", "stopped")
    assert holds_mark(layers - 1)
