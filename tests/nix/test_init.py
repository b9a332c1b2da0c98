"""`agentbox init`: what it detects, and that Nix accepts what it writes."""
import pytest
from harness import Box, Host
from nixcli import SYSTEM, Evaluator, flake_outputs, nix_version


@pytest.fixture
def folder(host):
    """Makes a project folder that has no config."""

    def make(files=(), name="project", on=host):
        on.count += 1
        box = Box(on, on.root / f"p{on.count}" / name, "vm")
        box.path.mkdir(parents=True)
        for relative, content in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
            box.write(relative, content)
        return box

    return make


@pytest.fixture
def init(tmp_path):
    """Runs init, and gives the manifest of the flake that it wrote."""

    def run(box, *arguments):
        box.run("init", *(arguments if "--backend" in arguments else ["--guest", "debian", *arguments]))
        outputs = flake_outputs(box.path / ".agentbox/flake.nix")
        return Evaluator(tmp_path).value(f"{outputs}.packages.{SYSTEM}.agentbox.manifest")

    return run


@pytest.mark.parametrize(
    "files, package, npm, preset",
    [
        (["package.json", "package-lock.json"], "nodejs", [], "npm"),
        (["package.json", "pnpm-lock.yaml"], "nodejs", ["pnpm@10"], "npm"),
        (["package.json", "yarn.lock"], "nodejs", ["yarn"], "npm"),
        (["package.json", "bun.lockb"], "nodejs", ["bun"], "npm"),
        ({"package.json": '\ufeff{\r\n"packageManager": "yarn@4.1.0"\r\n}\r\n'}, "nodejs", ["yarn"], "npm"),
        (["go.mod"], "golang-go", [], "go"),
        (["Cargo.toml"], "cargo", [], "crates"),
        (["requirements.txt"], "python3-pip", [], "pypi"),
        (["pyproject.toml"], "python3-venv", [], "pypi"),
        (["Gemfile"], "bundler", [], "rubygems"),
        (["makefile"], "build-essential", [], "apt"),
        (["configure.ac", "Makefile.am"], "automake", [], "apt"),
        (["Dockerfile"], "docker.io", [], "docker"),
        (["compose.yaml"], "docker.io", [], "docker"),
    ],
)
def test_detects_packages_and_presets(folder, init, files, package, npm, preset):
    built = init(folder(files))
    assert package in built["debian"]["packages"]
    assert built["debian"]["npm"] == npm
    assert set(built["settings"]["networking"]["allow"]) == {preset, "apt"}


@pytest.mark.parametrize("node, release", [(">= 18", None), ("^18.20 || ^22", None), (">=20.11", "trixie")])
def test_the_release_has_the_node_that_the_project_asks_for(folder, init, node, release):
    built = init(folder({"package.json": '{"engines": {"node": "%s"}}' % node}))
    assert built["debian"]["release"] == release


def test_a_broken_package_json_is_named(folder):
    assert "package.json: " in folder({"package.json": "{ oops"}).run("init").stderr


@pytest.mark.parametrize(
    "name, hostname",
    [
        ("My_App.v2", "my-app-v2-vm"),
        ('a "b" ${c} #é', "a-b-c-vm"),
        ("日本", "dev-vm"),
        ("x" * 99, "x" * 60 + "-vm"),
    ],
)
def test_the_hostname_is_made_valid(folder, init, name, hostname):
    assert init(folder(name=name))["settings"]["vm"]["hostname"] == hostname


def test_agents_are_turned_on_by_any_of_their_names(folder, init):
    settings = init(folder(), "--agent", "Claude", "--agent", "codex", "--agent", "claudecode")["settings"]
    assert [settings[name]["enable"] for name in ("claudecode", "codex", "cursor")] == [True, True, False]
    assert settings["hostShares"] == [] and settings["secrets"] == {}


def test_bwrap_gets_presets_and_no_packages(folder, init):
    built = init(folder(["go.mod", "Dockerfile"]), "--backend", "bwrap", "--source", "mount")
    assert (built["backend"], built["sandbox"]["profile"]) == ("bwrap", None)
    assert "go" in built["settings"]["networking"]["allow"]
    assert built["settings"]["project"]["source"]["type"] == "mount"


@pytest.mark.parametrize(
    "remote, written",
    [
        ("https://me:s3cret@git.test/a.git", "https://git.test/a.git"),
        ("https://s3cret@git.test/a@b.git", "https://git.test/a@b.git"),
        ("https://git.test/a.git?token=s3cret", "https://git.test/a.git"),
        ("https://me:s3/cret@git.test/a.git", "https://git.test/a.git"),
        ("ssh://git:s3cret@git.test/a.git", "ssh://git@git.test/a.git"),
        ('git@git.test:"${a}".git', 'git@git.test:"${a}".git'),
    ],
)
def test_a_git_source_takes_the_remote_and_branch_without_credentials(folder, init, remote, written):
    box = folder()
    box.git("init", "-q", "-b", "local")
    box.git("remote", "add", "fork", remote)
    box.git("config", "branch.local.remote", "fork")
    box.git("config", "branch.local.merge", "refs/heads/topic/${x}")
    source = init(box, "--source", "git")["settings"]["project"]["source"]
    assert (source["type"], source["git"]["url"], source["git"]["ref"]) == ("git", written, "topic/${x}")


@pytest.mark.parametrize(
    "arguments, status, message",
    [
        (["--guest", "arch"], 2, "nixos, debian"),
        (["--agent", "clippy"], 2, "claudecode, codex"),
        (["--backend", "bwrap", "--guest", "nixos"], 2, "takes no guest"),
        (["--source", "git"], 1, "has no git remote"),
    ],
)
def test_bad_input_writes_nothing(folder, arguments, status, message):
    box = folder()
    assert message in box.run("init", *arguments, check=status).stderr
    assert list(box.path.iterdir()) == []


@pytest.mark.parametrize("config", [".agentbox/flake.nix", "flake.nix"])
def test_never_overwrites_a_config(folder, config):
    text = '{ inputs.agentbox.url = "github:gotha/agentbox"; }'
    box = folder({config: text})
    assert "has a config already" in box.run("init", check=1).stderr
    assert [path.read_text() for path in box.path.rglob("*.nix")] == [text]


def test_refuses_the_home_folder(host):
    assert "whole home folder" in host.run("init", check=1).stderr


def test_approves_only_what_it_wrote(folder):
    assert folder({"flake.nix": "{ outputs = _: { }; }"}).json("init")["approved"]
    box = folder({".agentbox/flake.lock": "{}"})
    assert not box.json("init")["approved"]
    assert "not approved" in box.run("up", check=1).stderr


def test_picks_nixos_only_where_nix_can_build_it(folder, tmp_path):
    old = nix_version("nix") < (2, 18)
    without_cache = folder().json("init")
    assert without_cache["guest"] == "debian"
    assert ("needs Nix 2.18" if old else "binary caches") in without_cache["reason"]
    with Host(env={"NIX_CONFIG": f"substituters = file://{tmp_path}"}) as cached:
        printed = folder(on=cached).run("init").stdout
    assert ("Debian VM (nixpkgs needs Nix 2.18" if old else "NixOS VM (Nix is recent") in printed


def test_the_nixos_flake_evaluates_with_every_detected_package(folder, tmp_path):
    box = folder(
        [
            "package.json",
            "pnpm-lock.yaml",
            "yarn.lock",
            "bun.lock",
            "go.mod",
            "Cargo.toml",
            "uv.lock",
            "pyproject.toml",
            "Gemfile",
            "Makefile",
            "CMakeLists.txt",
            "meson.build",
            "configure.ac",
            "Dockerfile",
        ]
    )
    box.run("init", "--guest", "nixos", "--agent", "claudecode")
    output = f"{flake_outputs(box.path / '.agentbox/flake.nix')}.nixosConfigurations.vm-{SYSTEM}"
    built = Evaluator(tmp_path).value(
        f"{{ inherit ({output}.config.system.build.agentbox) drvPath manifest; }}", with_nixpkgs=True
    )
    assert {"nodejs", "go", "cargo", "ruby"} <= set(built["manifest"]["settings"]["packages"]["extra"])
    assert built["manifest"]["settings"]["docker"]["enable"]
