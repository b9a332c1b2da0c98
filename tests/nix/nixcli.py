"""Runs the real Nix on a private store, for tests of the flake library.

AGENTBOX_TEST_NIX names another nix program, and AGENTBOX_TEST_NIXPKGS a checkout of nixpkgs.
"""
import functools
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[2]
LIBRARY = REPO / "nix"
NIX = os.environ.get("AGENTBOX_TEST_NIX", "nix")
SYSTEM = f"{os.uname().machine}-linux"


def quote(text):
    """As a Nix string."""
    return json.dumps(str(text), ensure_ascii=False).replace("$", "\\$")


@functools.cache
def nix_version(program=NIX):
    text = subprocess.check_output([program, "--version"], text=True)
    return tuple(int(part) for part in re.search(r"(\d+)\.(\d+)", text).groups())


def nixpkgs():
    """The checkout to test against. Skips the test where there is none."""
    path = os.environ.get("AGENTBOX_TEST_NIXPKGS")
    if not path:
        pytest.skip("AGENTBOX_TEST_NIXPKGS does not name a checkout of nixpkgs")
    if nix_version() < (2, 18):
        pytest.skip("nixpkgs needs Nix 2.18 or newer; name one in AGENTBOX_TEST_NIX")
    return Path(path)


def flake_text(config, function="mkDebianVm", inputs=""):
    """A project's flake whose extraConfig is the Nix text `config`, which starts on line 6."""
    return f"""{{
  inputs.agentbox.url = "flake:agentbox"; {inputs}
  outputs = {{ agentbox, ... }}@inputs: {{
    packages.{SYSTEM}.agentbox = agentbox.lib.{function} {{
      hostSystem = "{SYSTEM}";
      extraConfig = {config};
    }};
  }};
}}
"""


class Evaluator:
    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "expression.nix"

    def run(self, expression, with_nixpkgs=False):
        """Evaluates `expression`, on line 2 of a file, with the library in scope as `agentbox`."""
        source = 'throw "nixpkgs was touched"'
        if with_nixpkgs:
            # As getFlake would, without copying all of nixpkgs to the store.
            root = quote(nixpkgs())
            source = (
                f'let self = (import ({root} + "/flake.nix")).outputs {{ inherit self; }}'
                f" // {{ outPath = {root}; }}; in self"
            )
        self.file.write_text(
            f'let nixpkgs = {source}; hostSystem = "{SYSTEM}"; library = {quote(LIBRARY)}; '
            f"agentbox = import library {{ inherit nixpkgs; }}; in\n{expression}\n"
        )
        return subprocess.run(
            [
                NIX,
                "--extra-experimental-features",
                "nix-command flakes",
                "--store",
                self.folder / "store",
                "eval",
                "--json",
                "--file",
                self.file,
            ],
            capture_output=True,
            text=True,
        )

    def value(self, expression, **options):
        result = self.run(expression, **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def error(self, expression, **options):
        result = self.run(expression, **options)
        assert result.returncode != 0, result.stdout
        return result.stderr


def flake_outputs(path):
    """Nix text for the outputs of the flake at `path`, given this checkout's library."""
    return (
        f"(let flake = import {quote(path)}; self = flake.outputs (builtins.intersectAttrs "
        "(builtins.functionArgs flake.outputs) { inherit self nixpkgs agentbox; }); in self)"
    )
