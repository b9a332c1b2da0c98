"""A real NixOS guest. It needs nixpkgs and a binary cache for it:

    AGENTBOX_TEST_NIXPKGS=~/nixpkgs AGENTBOX_TEST_NIX_CACHE=URL scripts/test tests/nix/test_nixos_boot.py
"""
import os
import shutil
from pathlib import Path

import pytest
from harness import Host
from nixcli import NIX, nixpkgs

FLAKE = """{
  inputs = { nixpkgs.url = "path:%s"; agentbox.url = "github:gotha/agentbox"; };
  outputs = { self, nixpkgs, agentbox }: {
    nixosConfigurations = agentbox.lib.forAllVms (hostSystem: agentbox.lib.mkDevVm {
      inherit hostSystem;
      extraConfig = { pkgs, ... }: {
        agentbox = { vm = { hostname = "real"; memorySize = 2048; }; environment.variables.TEXT = "it's"; };
        environment.systemPackages = [ %s ];
      };
    });
  };
}
"""


def test_nixos_boots_and_a_new_image_keeps_all_but_nix():
    cache = os.environ.get("AGENTBOX_TEST_NIX_CACHE")
    if not cache:
        pytest.skip("AGENTBOX_TEST_NIX_CACHE does not name a binary cache for nixpkgs")
    source, config = nixpkgs(), ".agentbox/flake.nix"
    path = f"{Path(shutil.which(NIX)).parent}:{os.environ['PATH']}"
    with Host(env={"NIX_CONFIG": f"substituters = {cache}", "PATH": path}) as host:
        box = host.project(files={config: FLAKE % (source, ""), "README": "hello\n"}, git=True)
        box.run("up", timeout=3600)
        facts = box.sh('. /etc/os-release; echo "$ID $(hostname) $USER $TEXT"; cat README')
        assert facts == "nixos real dev it's\nhello\n"
        assert box.sh("systemctl is-system-running --wait") == "running\n"
        assert box.sh("sudo -n id -u; git status --short -- README") == "0\n"
        assert box.run("exec", "--ssh", "--", "id", "-un").stdout == "dev\n"
        added = box.sh("echo mine >~/notes; nix-store --verify; nix-store --add ~/notes").strip()

        box.run("restart")
        assert box.sh(f"nix-store --check-validity {added}; cat {added}") == "mine\n"

        box.write(config, FLAKE % (source, "pkgs.hello"))
        box.run("up", "--yes", timeout=3600)
        box.sh(f"nix-store --verify && test ! -e {added}")
        assert box.sh("cat ~/notes; hello") == "mine\nHello, world!\n"
