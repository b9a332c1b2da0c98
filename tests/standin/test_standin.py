"""The daemon's side of the NixOS guest, on a stand-in that is built by real Nix and booted in a real VM."""
import shutil
from pathlib import Path

import parts
import pytest
from images import shared_base

FLAKE = """{
  inputs = { agentbox.url = "flake:agentbox"; parts = { url = "path:%s"; flake = false; }; };
  outputs = { self, agentbox, parts }: {
    nixosConfigurations = agentbox.lib.forAllVms (hostSystem: import ./standin {
      inherit agentbox parts hostSystem;
      extraConfig.agentbox = {
        vm = { hostname = "standin"; cores = 1; memorySize = 512; diskSize = 1024; };
        networking.ssh.enable = false;
        environment.variables.IMAGE = "%s";
      };
    });
  };
}
"""


@pytest.fixture(scope="module")
def gathered(tmp_path_factory):
    if reason := parts.missing():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("parts")
    parts.gather(shared_base(), folder)
    return folder


@pytest.fixture(scope="module")
def standin(host, gathered):
    files = {".agentbox/flake.nix": FLAKE % (gathered, "first"), "README": "hello\n"}
    box = host.project(files=files, git=True)
    shutil.copytree(
        Path(__file__).parent,
        box.path / ".agentbox/standin",
        ignore=shutil.ignore_patterns("*.py", "__pycache__"),
    )
    box.run("up", "--yes")
    yield box
    box.destroy()


def test_commands_run_with_nothing_at_a_fixed_path(standin):
    assert standin.sh("echo /bin/* /usr/*/* /lib* /sbin*") == "/bin/sh /usr/bin/env /lib* /sbin*\n"
    assert standin.sh('echo "$(hostname) $(id -un) $(id -g) $PATH"; pwd; cat README').splitlines() == [
        "standin dev 100 /run/current-system/sw/bin",
        "/home/dev/project",
        "hello",
    ]
    assert standin.sh("git log --format=%s") == "Begin\n"
    mounts = {line.split()[1]: line.split()[2] for line in standin.sh("cat /proc/mounts").splitlines()}
    assert (mounts["/"], mounts["/nix/.ro-store"], mounts["/nix/store"]) == ("ext4", "erofs", "overlay")


def test_the_project_travels_both_ways(standin):
    standin.write("edit", "from the host\n")
    assert standin.sh("cat edit; echo from the box >made") == "from the host\n"
    standin.run("pull")
    assert (standin.path / "made").read_text() == "from the box\n"


def test_l6_a_garbage_collection_harms_no_box(standin):
    host = standin.host
    store = host.state / "nix"
    if not store.exists():
        pytest.skip("builds use the system's Nix store here, which a test must not collect")
    environment = {"NIX_REMOTE": str(store)}
    for command in ("status", "suspend", "stop"):
        standin.run(command)
        litter = host.command("nix-store", "--add", host.home / ".gitconfig", env=environment).stdout.strip()
        host.command("nix-collect-garbage", "-d", env=environment)
        assert not Path(f"{store}{litter}").exists()
        assert standin.sh("cat README /nix/.ro-store/.system").startswith("hello\n/nix/store/")


def test_a_new_image_keeps_all_but_what_the_box_added_to_nix(standin, gathered):
    standin.sh("echo added >/nix/store/added; mkdir -p /nix/var/nix /var; echo kept >/var/data", root=True)
    standin.sh("echo mine >~/notes; echo work >draft")
    standin.run("restart")
    assert standin.sh("cat /nix/store/added; ls /nix/var") == "added\nnix\n"

    standin.write(".agentbox/flake.nix", FLAKE % (gathered, "second"))
    standin.run("up", "--yes")
    assert standin.sh("grep IMAGE /etc/profile; cat /var/data ~/notes draft").splitlines() == [
        "export IMAGE='second'",
        "kept",
        "mine",
        "work",
    ]
    standin.sh("test ! -e /nix/store/added && test ! -e /nix/var")
