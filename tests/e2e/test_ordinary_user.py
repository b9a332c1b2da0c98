"""The main job without root, with no set-up, from an installed tree."""
import contextlib
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from accounts import account, installation, user_host
from harness import wait_until
from images import seed_base


@pytest.fixture(scope="module")
def user():
    with account() if os.geteuid() == 0 else contextlib.nullcontext() as name:
        with installation() as prefix, user_host(prefix, name) as host:
            yield host


def build_command(user, cache):
    return [user.bin / "../share/agentbox/image/build-image", cache, "bookworm", "", ""]


@pytest.fixture(scope="module")
def first_up(user):
    """A box whose image was begun by a daemon that was killed, then asked for twice at once."""
    cache = user.home / ".cache/agentbox"
    seed_base(cache)
    user.own(cache.parent)
    box = user.project(files={"file": "from the host\n"})
    with box.popen("up", stderr=subprocess.DEVNULL):
        wait_until(lambda: list(cache.glob("images/*.work/shared/root/etc")), 300, "a build")
        user.kill_daemon()
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    askers = [box.popen("up", **pipes), user.popen(build_command(user, cache), **pipes)]
    said = [asker.communicate(timeout=900)[1] for asker in askers]
    assert [asker.returncode for asker in askers] == [0, 0], said
    return box, "".join(said)


def test_an_interrupted_build_is_redone_once_and_leaves_no_litter(user, first_up):
    assert first_up[1].count("Making the Debian image") == 1
    folders = [path for path in (user.home / ".cache/agentbox/images").iterdir() if path.is_dir()]
    assert len(folders) == 1 and folders[0].suffix != ".work"


@pytest.mark.slow
def test_a_release_is_bootstrapped_with_its_real_owners(user):
    user.command(*build_command(user, user.home / "empty"))
    with tarfile.open(next(user.home.glob("empty/bases/*/base.tar"))) as archive:
        shadow, sudo = archive.getmember("./etc/shadow"), archive.getmember("./usr/bin/sudo")
    assert (shadow.uid, shadow.gid, sudo.uid, sudo.mode) == (0, 42, 0, 0o4755)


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


def test_a_snapshot_is_restored_in_the_session(first_up):
    box = first_up[0]
    box.sh("echo before >/dev/shm/state")
    box.run("snapshot", "save", "point")
    box.sh("echo after >/dev/shm/state")
    box.run("snapshot", "restore", "point")
    assert box.sh("cat /dev/shm/state") == "before\n"


def test_the_box_boots_again_without_its_cache_and_with_a_guarded_mount(user, first_up):
    box = first_up[0]
    box.sh("echo kept >~/note")
    shutil.rmtree(user.home / ".cache/agentbox")
    assert box.sh("cat ~/note") == "kept\n"
    box.run("stop")
    user.run("daemon", "stop")
    box.configure('mounts = [ { hostPath = "."; dest = "/shared"; writable = true; } ];')
    config = (box.path / ".agentbox/flake.nix").read_text()
    assert "Debian" not in box.run("up").stderr
    assert box.sh("cat ~/note") == "kept\n"

    box.sh("cd /shared && echo made >made && ! echo bad >>.agentbox/flake.nix", root=True)
    assert (box.path / "made").stat().st_uid == user.home.stat().st_uid
    assert (box.path / ".agentbox/flake.nix").read_text() == config
