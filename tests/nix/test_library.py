"""The flake library where there is no nixpkgs: options, their errors and the Debian manifest."""
import json
import subprocess

import pytest
from nixcli import LIBRARY, REPO, SYSTEM, Evaluator, flake_outputs, quote


@pytest.fixture
def nix(tmp_path):
    return Evaluator(tmp_path)


def manifest(config, function="mkDebianVm", modules=""):
    return (
        f"(agentbox.lib.{function} {{ inherit hostSystem; extraConfig = {config}; "
        f"modules = [ {modules} ]; }}).manifest"
    )


def file_text(built, path):
    return next(file["text"] for file in built["files"] if file["path"] == path)


def test_defaults_are_the_safe_ones_and_need_no_packages(nix):
    built = nix.value(manifest("{ }"))
    settings = built["settings"]
    assert (built["version"], built["backend"], built["guest"]) == (1, "vm", "debian")
    assert built["debian"] == {"release": None, "packages": [], "npm": []}
    assert settings["networking"]["mode"] == "allowlist"
    assert settings["networking"]["allow"] == ["apt"]
    assert settings["networking"]["ssh"] == {"enable": True, "passwordAuth": False, "permitRootLogin": "no"}
    source = settings["project"]["source"]
    assert (source["type"], source["refresh"]) == ("copy", "live")
    assert (settings["hostShares"], settings["mounts"], settings["secrets"]) == ([], [], {})
    assert settings["vm"]["memorySize"] is None


def test_defaults_follow_the_user(nix):
    settings = nix.value(manifest('{ agentbox.user.name = "ada"; }'))["settings"]
    assert settings["user"]["home"] == "/home/ada"
    assert settings["project"]["destPath"] == "/home/ada/project"
    assert settings["development"]["direnv"]["whitelist"] == ["/home/ada/project"]


@pytest.mark.parametrize(
    "config, message",
    [
        ("agentbox.vm.core = 2", "`agentbox.vm.core' does not exist"),
        ("agentbox.dokcer.enable = true", "`agentbox.dokcer' does not exist"),
        ("services.nginx.enable = true", "`services' does not exist"),
        ('agentbox.vm.cores = "2"', "`agentbox.vm.cores' takes null or integer"),
        ("agentbox.vm = 2", "`agentbox.vm' is a group of options"),
        ('agentbox.vm.hostname = "my_box"', "`agentbox.vm.hostname' takes host name"),
        (
            "agentbox.networking.ports = [ 70000 ]",
            "`agentbox.networking.ports' takes integer from 1 to 65535",
        ),
        ('agentbox.networking.allow = [ "a b" ]', "`agentbox.networking.allow' takes host"),
        ('agentbox.packages.extra = [ "--force-yes" ]', "`agentbox.packages.extra' takes package"),
        ('agentbox.project.source.type = "rsync"', 'one of "copy", "git", "mount"'),
        ('agentbox.hostShares = [ { hostpath = "a"; } ]', "`agentbox.hostShares.hostpath' does not exist"),
        ('agentbox.mounts = [ { hostPath = "a"; } ]', "`agentbox.mounts.dest' has no value"),
        ('agentbox.environment.variables."A;B" = "1"', "is not a valid variable name"),
        ('agentbox.secrets.A = { hosts = [ "a" ]; file = ./key; }', "is a path (write it as a string)"),
    ],
)
def test_a_wrong_option_is_named_with_its_file_and_line(nix, config, message):
    error = nix.error(manifest(f"{{ {config}; }}"))
    assert message in error
    assert f"{nix.file}:2" in error


@pytest.mark.parametrize(
    "config, message",
    [
        ('project.source.type = "git"', "git.url' needs a value"),
        ('hostShares = [ { hostPath = "a/../../etc"; } ]', "leaves the home folder"),
        ('secrets.A.hosts = [ "a" ]', "exactly one of `env' and `file'"),
        ('user.name = "root"', "cannot be root"),
        ("codex.apiKeyFromHost = true", "needs `agentbox.codex.enable'"),
        ('sandbox.devShell = "default"', "is for lib.mkSandbox"),
    ],
)
def test_options_that_contradict_are_refused(nix, config, message):
    assert message in nix.error(manifest(f"{{ agentbox.{config}; }}"))


def test_modules_merge_as_in_nixos(nix):
    settings = nix.value(
        manifest(
            """{ config, lib, ... }: {
          imports = [ { agentbox = { networking.ports = [ 1 ]; vm.cores = lib.mkDefault 1; }; } ];
          config = lib.mkMerge [
            { agentbox = { vm.cores = 3; docker.enable = true; vm.hostname = "a"; hooks.postStart = "a"; }; }
            (lib.mkIf config.agentbox.docker.enable { agentbox.networking.ports = [ 2 ]; })
            (lib.mkIf config.agentbox.codex.enable { agentbox.networking.ports = [ 3 ]; })
          ];
        }""",
            modules="""({ lib, ... }: {
              agentbox = { vm.hostname = lib.mkForce "b"; hooks.postStart = "b"; };
            })""",
        )
    )["settings"]
    assert settings["networking"]["ports"] == [1, 2]
    assert (settings["vm"]["cores"], settings["vm"]["hostname"]) == (3, "b")
    assert settings["hooks"]["postStart"] == "a\nb"
    clash = manifest("{ agentbox.vm.cores = 1; }", modules="{ agentbox.vm.cores = 2; }")
    assert "`agentbox.vm.cores' is both 1 and 2" in nix.error(clash)


@pytest.mark.parametrize("name, agent", json.loads((LIBRARY / "agents.json").read_text()).items())
def test_an_agent_brings_its_package_hosts_files_and_key(nix, name, agent):
    flags = "{ enable = true; syncConfigFromHost = true; apiKeyFromHost = true; }"
    built = nix.value(manifest(f"{{ agentbox.{name} = {flags}; }}"))
    settings, variable = built["settings"], agent["key"]["variable"]
    if "npm" in agent:
        assert built["debian"]["npm"] == [agent["npm"]]
        assert "npm" in settings["networking"]["allow"]
    else:
        assert agent["installer"] in file_text(built, f"/usr/local/bin/{agent['command']}")
    assert name in settings["networking"]["allow"]
    assert [share["hostPath"] for share in settings["hostShares"]] == agent["files"]
    assert settings["secrets"] == {variable: {"hosts": agent["key"]["hosts"], "env": variable, "file": None}}
    # A tool's whole folder would hold the transcripts of other projects.
    assert all("/" in path for path in agent["files"])


def test_text_stays_text_in_the_profile_and_gitconfig(nix, tmp_path):
    text = 'it\'s $HOME `id` "quoted" \\ # é'
    built = nix.value(
        manifest(
            f"{{ agentbox = {{ environment.variables.TEXT = {quote(text + chr(10))}; "
            f"development.git.safeDirectories = [ {quote(text)} ]; }}; }}"
        )
    )
    profile = file_text(built, "/etc/profile.d/agentbox-options.sh")
    assert subprocess.check_output(["sh", "-c", profile + 'printf %s "$TEXT"'], text=True) == text + "\n"
    (tmp_path / "gitconfig").write_text(file_text(built, "/etc/gitconfig"))
    git = ["git", "config", "--file", tmp_path / "gitconfig", "safe.directory"]
    assert subprocess.check_output(git, text=True) == text + "\n"


def test_a_sandbox_without_packages_never_touches_nixpkgs(nix):
    built = nix.value(manifest("{ pkgs, ... }: { agentbox.codex.enable = true; }", "mkSandbox"))
    assert (built["backend"], built["guest"], built["sandbox"]) == ("bwrap", "host", {"profile": None})
    assert built["settings"]["networking"]["allow"] == ["codex"]
    assert "needs a VM" in nix.error(manifest("{ agentbox.docker.enable = true; }", "mkSandbox"))


@pytest.mark.parametrize(
    "example, guest", [("hello", "debian"), ("python-debian", "debian"), ("sandbox", "host")]
)
def test_examples_evaluate(nix, example, guest):
    outputs = flake_outputs(REPO / "examples" / example / ".agentbox" / "flake.nix")
    assert nix.value(f"{outputs}.packages.{SYSTEM}.agentbox.manifest")["guest"] == guest


def test_the_docs_hold_the_present_tables(nix):
    page = (REPO / "docs" / "configuration.md").read_text()
    for name, table in nix.value('import (library + "/lib/docs.nix")').items():
        assert table in page, f"paste in: nix eval --raw --file nix/lib/docs.nix {name}"
