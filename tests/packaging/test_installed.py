"""Installed outside the checkout, agentbox does its main job."""
import subprocess

import pytest
from debfile import deb, depends
from harness import REPOSITORY, Host


def do_the_main_job(prefix):
    with Host(prefix=prefix) as host:
        assert host.json("daemon", "status")["data"] == str(prefix / "share/agentbox")
        for backend in ["vm", "bwrap"]:
            box = host.project(backend, files={"note": "from the host\n"}, git=True).up()
            assert box.sh("cat note && echo from the box >note") == "from the host\n"
            assert (box.path / "note").read_text() == "from the host\n"
            box.run("pull")
            assert (box.path / "note").read_text() == "from the box\n"
        fresh = host.root / "fresh"
        fresh.mkdir()
        host.run("-C", fresh, "init")
        assert (fresh / ".agentbox/flake.nix").is_file()


def test_from_the_deb(tmp_path):
    subprocess.run(["dpkg-deb", "--extract", deb(), tmp_path], check=True)
    usr = tmp_path.resolve() / "usr"
    for path in [
        "man/man1/agentbox.1.gz",
        "man/man1/agentboxd.1.gz",
        "bash-completion/completions/agentbox",
        "zsh/vendor-completions/_agentbox",
        "fish/vendor_completions.d/agentbox.fish",
        "doc/agentbox/copyright",
    ]:
        assert (usr / "share" / path).stat().st_size
    assert "\nExecStart=/usr/bin/agentboxd\n" in (usr / "lib/systemd/user/agentboxd.service").read_text()
    assert {"libvirt0", "libvirt-daemon-driver-qemu", "bubblewrap", "git"} <= set(depends())
    do_the_main_job(usr)


@pytest.mark.slow
def test_from_a_clone(tmp_path):
    if not (REPOSITORY / ".git").exists():
        pytest.skip("the source is not a git checkout")
    clone, prefix = tmp_path / "clone", tmp_path.resolve() / "a prefix"
    for argv in (
        ["git", "clone", "-q", REPOSITORY.as_uri(), clone],
        [
            "meson",
            "setup",
            clone / "build",
            clone,
            f"--prefix={prefix}",
            "--buildtype=plain",
            "-Dtests=false",
        ],
        ["meson", "install", "-C", clone / "build"],
        ["rm", "-rf", clone],
    ):
        subprocess.run(argv, check=True)
    do_the_main_job(prefix)
