"""The root flake, evaluated to its derivations against real nixpkgs."""
import json
import subprocess

import pytest
from harness import BUILD
from nixcli import REPO, SYSTEM, Evaluator, flake_outputs, nixpkgs

FLAKE = flake_outputs(REPO / "flake.nix")


@pytest.fixture(scope="module")
def nix(tmp_path_factory):
    nixpkgs()
    return Evaluator(tmp_path_factory.mktemp("flake"))


def test_package_shell_and_checks(nix):
    outputs = nix.value(
        f"""let flake = {FLAKE}; package = flake.packages.{SYSTEM}.default; in {{
      inherit (package) version;
      library = builtins.attrNames flake.lib == builtins.attrNames agentbox.lib && flake ? nixosModules;
      derivations = map (output: output.drvPath) ([ package flake.devShells.{SYSTEM}.default ]
        ++ builtins.attrValues flake.checks.{SYSTEM});
    }}""",
        with_nixpkgs=True,
    )
    printed = subprocess.check_output([BUILD / "agentbox", "--version"], text=True)
    assert printed.split()[1] == outputs["version"]
    assert outputs["library"] and len(set(outputs["derivations"])) == 4


def test_home_manager_module(nix):
    """Home Manager is no input of ours, so the options of its that the module uses are declared here."""
    config = nix.value(
        f"""let inherit (nixpkgs) lib; in (lib.evalModules {{ modules = [
      {FLAKE}.homeManagerModules.default
      {{
        _module.args.pkgs = nixpkgs.legacyPackages.{SYSTEM};
        services.agentbox = {{ enable = true; environment.NOTE = {json.dumps('100% "so"')}; }};
      }}
      {{ options = lib.mapAttrsRecursive (_: default: lib.mkOption {{ inherit default; }}) {{
        home = {{ packages = [ ]; profileDirectory = "/profile"; }};
        xdg = {{ configFile = null; stateHome = "/state"; cacheHome = "/cache"; }};
      }}; }}
    ]; }}).config.xdg.configFile""",
        with_nixpkgs=True,
    )
    assert config["systemd/user/agentboxd.socket"]["source"].endswith("/share/systemd/user/agentboxd.socket")
    text = config["systemd/user/agentboxd.service.d/environment.conf"]["text"]
    assert r'"NOTE=100%% \"so\""' in text and ":/profile/bin:" in text and '"XDG_STATE_HOME=/state"' in text
