"""Approval, locks and failed builds, through the daemon. Bubblewrap boxes show a build's result at once."""
import json
import os
import shutil

import pytest
from harness import flake
from nixcli import SYSTEM, flake_text

CONFIG = ".agentbox/flake.nix"
LOCK = ".agentbox/flake.lock"


def sets(value):
    return f'environment.variables.VALUE = "{value}";'


def value_in(box):
    return box.exec("printenv", "VALUE").stdout.strip()


def root_flake(project, files, **options):
    box = project("bwrap", files=files, allow=False, **options)
    (box.path / CONFIG).unlink()
    return box


def test_b1_nothing_is_evaluated_until_it_is_approved(project):
    shares = 'hostShares = builtins.trace "was evaluated" [ { hostPath = ".ssh"; } ];'
    box = project("bwrap", shares, allow=False)
    for arguments, status in [(["up"], 1), (["exec", "--", "true"], 125)]:
        stderr = box.run(*arguments, check=status).stderr
        assert "agentbox allow" in stderr and "was evaluated" not in stderr
    assert not (box.path / LOCK).exists()
    assert "was evaluated" in box.run("up", "--yes").stderr


def test_an_approval_holds_for_one_folder(project):
    project("bwrap", sets("same"))
    assert "not approved" in project("bwrap", sets("same"), allow=False).run("up", check=1).stderr


def test_a_change_waits_for_approval_and_up(project):
    box = project("bwrap", sets("old")).up()
    box.write(CONFIG, flake("bwrap", sets("new")))
    stale = box.exec("printenv", "VALUE")
    assert stale.stdout == "old\n" and "config has changed" in stale.stderr
    assert "has changed and is not approved" in box.run("up", check=1).stderr
    box.run("allow")
    assert value_in(box) == "old" and box.status()["configStale"]
    assert value_in(box.up()) == "new" and not box.status()["configStale"]
    box.write(CONFIG, flake("bwrap", sets("old")))
    assert value_in(box.up()) == "old"


def test_an_unchanged_config_skips_nix(project):
    box = project("bwrap", 'vm.hostname = builtins.trace "was evaluated" "a";')
    assert "was evaluated" in box.run("up").stderr
    box.write(".agentbox/.flake.nix.swp", "an editor's")
    (box.path / ".agentbox/result").symlink_to("/nix/store/gone")
    box.run("stop")
    assert "was evaluated" not in box.run("up").stderr


def test_l7_an_ignored_config_at_an_odd_path_builds(project):
    box = project("bwrap", sets("built"), {".gitignore": ".agentbox\n"}, name="a b,'c'&<#é?%20", git=True)
    assert value_in(box) == "built"


def test_a_bom_and_crlf_give_the_same_build(project):
    text = flake("bwrap", "environment.variables.VALUE = ''\n  a\n  b'';")
    box = project("bwrap", files={CONFIG: "\ufeff" + text.replace("\n", "\r\n")})
    assert box.exec("printenv", "VALUE", text=False).stdout == b"a\nb\n"
    box.write(CONFIG, text.encode("utf-16"))
    assert "save it as UTF-8" in box.run("allow", check=1).stderr


@pytest.mark.parametrize(
    "config, message",
    [
        ("{ agentbox.vm.cores = ; }", "syntax error"),
        ("{ agentbox.vm.cores = four; }", "undefined variable 'four'"),
        ("{ agentbox.vm.core = 4; }", "`agentbox.vm.core' does not exist"),
    ],
)
def test_a_failed_build_names_the_users_file_and_line(project, config, message):
    box = project(files={CONFIG: flake_text(config)}, name="my project")
    stderr = box.run("up", check=1).stderr
    assert message in stderr and f"{box.path}/{CONFIG}:6" in stderr
    assert "\x1b" not in stderr and "/nix/store" not in stderr


def test_a_failed_build_leaves_the_box_as_it_was(project):
    box = project("bwrap", sets("good")).up()
    box.configure("vm.core = 1;")
    box.run("up", check=1)
    assert value_in(box) == "good"


def test_a_failed_builder_shows_its_log(project):
    box = project(
        files={
            ".agentbox/bin/busybox": open(shutil.which("busybox"), "rb").read(),
            CONFIG: f"""{{
      outputs = _: {{ packages.{SYSTEM}.agentbox = derivation {{
        name = "broken"; system = "{SYSTEM}"; builder = "${{./bin}}/busybox";
        args = [ "sh" "-c" "echo out of cheese; exit 3" ];
      }}; }};
    }}""",
        }
    )
    (box.path / ".agentbox/bin/busybox").chmod(0o755)
    stderr = box.run("up", "--yes", check=1).stderr
    assert "exit code 3" in stderr and "out of cheese" in stderr


def test_a_flake_without_a_box_says_what_it_lacks(project):
    box = project(files={CONFIG: "{ outputs = _: { }; }"})
    assert f"nor packages.{SYSTEM}.agentbox" in box.run("up", check=1).stderr


@pytest.mark.parametrize(
    "plant, message",
    [
        (lambda path, outside: path.symlink_to(outside), "a link that leaves the project"),
        (lambda path, _: os.mkfifo(path), "not a regular file"),
        (lambda path, _: path.touch() or os.truncate(path, 1 << 40), "passes its limit"),
    ],
)
def test_the_copy_refuses_what_does_not_belong(project, plant, message):
    box = project(allow=False)
    plant(box.path / ".agentbox/extra", box.host.home / ".gitconfig")
    assert message in box.run("allow", check=1).stderr


def test_the_first_build_locks_the_inputs_and_stays_approved(project, tmp_path):
    (tmp_path / "value").write_text("pinned")
    text = flake_text(
        '{ agentbox.environment.variables.VALUE = builtins.readFile "${inputs.data}/value"; }',
        "mkSandbox",
        f'inputs.data = {{ url = "path:{tmp_path}"; flake = false; }};',
    )
    box = project("bwrap", files={CONFIG: text}).up()
    written = (box.path / LOCK).read_text()
    assert json.loads(written)["nodes"].keys() == {"root", "data"}
    assert not box.status()["configStale"]

    box.destroy()
    (tmp_path / "value").write_text("moved on")
    assert value_in(box) == "pinned" and (box.path / LOCK).read_text() == written
    (box.path / LOCK).unlink()
    box.run("up", "--yes")
    assert value_in(box) == "moved on"
    box.write(LOCK, "<<<<<<< HEAD")
    assert "not approved" in box.run("up", check=1).stderr
    assert f"{box.path}/{LOCK}" in box.run("up", "--yes", check=1).stderr


def test_a_lock_that_pins_another_agentbox_is_left_alone(project):
    source = {"type": "github", "owner": "gotha", "repo": "agentbox"}
    pinned = source | {"rev": "0" * 40, "narHash": "sha256-" + "A" * 43 + "=", "lastModified": 1}
    lock = json.dumps(
        {
            "version": 7,
            "root": "root",
            "nodes": {
                "root": {"inputs": {"agentbox": "agentbox"}},
                "agentbox": {"original": source, "locked": pinned},
            },
        }
    )
    text = flake("bwrap", sets("ours")).replace("flake:agentbox", "github:gotha/agentbox")
    box = project("bwrap", files={CONFIG: text, LOCK: lock})
    assert value_in(box) == "ours" and (box.path / LOCK).read_text() == lock


@pytest.mark.parametrize(
    "inputs",
    [
        'inputs.nixpkgs.url = "path:%s";',
        'inputs.nixpkgs.url = "path:%s"; inputs.agentbox.inputs.nixpkgs.follows = "nixpkgs";',
        'inputs.stable.url = "path:%s"; inputs.nixpkgs.follows = "stable";',
    ],
)
def test_the_library_gets_the_projects_nixpkgs(project, tmp_path, inputs):
    (tmp_path / "flake.nix").write_text('{ outputs = _: { owner = "the project"; }; }')
    text = flake_text(
        "{ agentbox.environment.variables.VALUE = agentbox.inputs.nixpkgs.owner; }",
        "mkSandbox",
        inputs % tmp_path,
    )
    box = project("bwrap", files={CONFIG: text})
    assert value_in(box) == "the project"
    box.destroy()
    assert value_in(box) == "the project"


@pytest.mark.parametrize("git", [True, False])
def test_a_root_flake_gets_nix_files_and_declared_extras_alone(project, git):
    box = root_flake(
        project,
        git=git,
        files={
            "flake.nix": flake_text("./nix/box.nix", "mkSandbox"),
            "nix/box.nix": "{ agentbox.environment.variables.VALUE = builtins.readFile ../data/value; }",
            "data/value": "first",
            "secret.txt": "",
            "ignored.nix": "",
            ".gitignore": "ignored.nix\n",
        },
    )
    assert box.json("allow")["files"] == ["flake.nix", *([] if git else ["ignored.nix"]), "nix/box.nix"]
    assert ".agentbox/include" in box.run("up", check=1).stderr

    box.write(".agentbox/include", "\ufeff# extras\r\n\r\n ./data/ \r\n")
    box.run("up", "--yes")
    assert value_in(box) == "first" and (box.path / "flake.lock").exists()
    box.write("secret.txt", "no part of the config")
    assert not box.status()["configStale"]
    box.write("data/value", "second")
    assert box.status()["configStale"]
    box.run("up", "--yes")
    assert value_in(box) == "second"

    box.write("new/module.nix", "{ }")
    box.run("allow")
    assert box.status()["configStale"]
    box.write(".agentbox/include", "data\n../outside\n")
    assert 'include:2: "../outside" is not' in box.run("allow", check=1).stderr


def test_a_root_flake_is_approved_with_a_config_that_names_its_dev_shell(project):
    files = {"flake.nix": "{ outputs = _: { }; }"}
    assert project("bwrap", files=files).json("allow")["files"] == [CONFIG]
    box = project("bwrap", 'sandbox.devShell = "default";', files)
    assert box.json("allow")["files"] == [CONFIG, "flake.nix"]
    assert f"devShells.{SYSTEM}.default" in box.run("up", check=1).stderr
