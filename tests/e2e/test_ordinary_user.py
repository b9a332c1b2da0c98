"""The main job without root, with no set-up, from an installed tree. One image is built, from nothing."""
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from accounts import account, installation, user_host
from harness import wait_until


@pytest.fixture(scope="module")
def user():
    with account() if os.geteuid() == 0 else contextlib.nullcontext() as name:
        with installation() as prefix, user_host(prefix, name) as host:
            yield host


@pytest.fixture(scope="module")
def first_up(user):
    """A box whose image was begun by a daemon that was killed, then asked for by two boxes at once."""
    cache = user.home / ".cache/agentbox"
    box = user.project(files={"file": "from the host\n"})
    with box.popen("up", stderr=subprocess.DEVNULL):
        wait_until(lambda: list(cache.glob("bases/*.work/shared/root/etc")), 120, "a bootstrap")
        user.kill_daemon()
    other = user.project()
    ups = [each.popen("up", stderr=subprocess.PIPE, text=True) for each in (box, other)]
    said = [up.communicate(timeout=900)[1] for up in ups]
    assert [up.returncode for up in ups] == [0, 0], said
    other.destroy()
    return box, "".join(said)


def test_an_interrupted_build_is_redone_once_and_leaves_no_litter(user, first_up):
    assert first_up[1].count("Bootstrapping Debian") == 1
    for kind in ("bases", "images"):
        folders = [path for path in (user.home / ".cache/agentbox" / kind).iterdir() if path.is_dir()]
        assert len(folders) == 1 and folders[0].suffix != ".work"


def test_the_vm_runs_in_the_users_own_session(user, first_up):
    box = first_up[0]
    assert box.sh("cat file; id -un; sudo id -un; cat /proc/1/comm") == "from the host\ndev\nroot\nsystemd\n"
    checks = {check["name"]: check for check in user.json("doctor")["checks"]}
    assert "qemu:///session" in checks["libvirt"]["detail"]
    assert checks["debian-image"]["status"] == "ok"
    owners = {
        os.stat(f"/proc/{pid}").st_uid
        for pid in user.processes()
        if Path(f"/proc/{pid}/comm").read_text().startswith("qemu-system")
    }
    assert owners == {user.home.stat().st_uid} and 0 not in owners


def test_files_in_the_image_have_their_real_owners(first_up):
    listed = first_up[0].exec("stat", "-c", "%U:%G %a", "/etc/shadow", "/usr/bin/sudo", "/tmp").stdout
    assert listed == "root:shadow 640\nroot:root 4755\nroot:root 1777\n"


def test_plain_ssh_gets_in(user, first_up):
    config = first_up[0].run("ssh-config").stdout
    (user.home / "ssh").write_text(config)
    name = next(line.split()[1] for line in config.splitlines() if line.startswith("Host "))
    assert user.command("ssh", "-F", "ssh", "-o", "BatchMode=yes", name, "id -un").stdout == "dev\n"


def test_emptying_the_cache_harms_no_box(user, first_up):
    box = first_up[0]
    box.sh("echo kept >~/note")
    shutil.rmtree(user.home / ".cache/agentbox")
    assert box.sh("cat ~/note") == "kept\n"
    box.run("stop")
    user.run("daemon", "stop")
    assert "Debian" not in box.run("up").stderr
    assert box.sh("cat ~/note") == "kept\n"
