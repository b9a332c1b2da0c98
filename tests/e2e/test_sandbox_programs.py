"""The programs that a bubblewrap box has: the host's, and those from Nix."""
import os
import shutil

import pytest
from harness import Host
from sandboxes import plain_host, put

# There is no nixpkgs in the tests, so derivations are built with the host's own bash.
NIX_CONFIG = "substituters =\nsandbox-paths = /bin /usr /lib /lib64?"
DERIVATION = """derivation { name = "%s"; system = "%s"; builder = "/bin/bash"; PATH = "/usr/bin";
    outputs = [ "out" ]; args = [ "-c" ''%s'' ]; %s }"""
SYSTEM = f"{os.uname().machine}-linux"


def package(name):
    # Nix kills a builder that closes its output before it exits, as chmod would if it came last.
    script = (
        f"mkdir -p $out/bin; cd $out/bin; printf '#!/bin/sh\\necho {name} runs\\n' > {name}; "
        "chmod +x *; exit"
    )
    return "(%s)" % (DERIVATION % (name, SYSTEM, script, ""))


@pytest.fixture(scope="module", params=["user", "root"])
def owner(request):
    if request.param == "root" and os.geteuid() != 0:
        pytest.skip("needs root")
    with (plain_host if request.param == "user" else Host)(env={"NIX_CONFIG": NIX_CONFIG}) as host:
        yield host


def run_with(host, folders, text):
    path = ":".join([*map(str, folders), host.env["PATH"]])
    return host.run("run", "-c", text, env={"PATH": path}).stdout


def test_a_global_npm_package_under_the_home_starts(owner):
    prefix = owner.home / ".npm-global"
    put(owner, prefix / "lib/node_modules/@acme/agent/cli.js", "#!/usr/bin/env runtime\n", 0o755)
    put(owner, prefix / "lib/node_modules/@acme/agent/version", "1.2.3\n")
    put(owner, prefix / "etc/npmrc", "token")
    (prefix / "bin").mkdir()
    (prefix / "bin/agent").symlink_to("../lib/node_modules/@acme/agent/cli.js")
    runtime = put(
        owner,
        owner.home / ".nvm/v1/bin/runtime",
        '#!/bin/sh\ncat "$(dirname "$(realpath "$1")")/version"',
        0o755,
    )
    text = f"agent && test ! -e {prefix}/etc && ! touch {prefix}/bin/new"
    assert run_with(owner, [prefix / "bin", runtime.parent], text) == "1.2.3\n"


@pytest.mark.parametrize("programs", [".", "bin"])
def test_a_global_pnpm_package_starts(owner, programs):
    pnpm = owner.home / f"{len(programs)}/pnpm"
    put(owner, pnpm / "store/v11/links/tool/data", "from the store\n")
    put(owner, pnpm / "store/v11/files/other", "of another project")
    put(owner, pnpm / programs / "tool", f"#!/bin/sh\ncat {pnpm}/global/tool/data", 0o755)
    (pnpm / "global").mkdir()
    (pnpm / "global/tool").symlink_to("../store/v11/links/tool")
    assert (
        run_with(owner, [pnpm / programs], f"tool && test ! -e {pnpm}/store/v11/files") == "from the store\n"
    )


def test_nothing_beside_a_program_is_shown(owner):
    home = owner.home
    put(owner, home / "bin/tool", "#!/bin/sh\necho tool", 0o755)
    put(owner, home / ".local/share/linked/versions/2", "#!/bin/sh\necho linked", 0o755)
    put(owner, home / "src/other/bin/own", "#!/bin/sh\necho own", 0o755)
    put(owner, home / "at-home", "#!/bin/sh", 0o755)
    hidden = [
        put(owner, home / path, "secret")
        for path in (
            "bin/notes.txt",
            ".local/share/linked/login",
            ".local/share/keys",
            "src/other/lib/code",
            "src/other/.env",
            "src/other/shims/code",
        )
    ]
    (home / ".local/bin").mkdir()
    (home / ".local/bin/linked").symlink_to(home / ".local/share/linked/versions/2")
    (home / ".local/bin/keys").symlink_to(home / ".local/share/keys")
    (home / ".local/bin/loop").symlink_to("loop")
    folders = [home / "bin", home / ".local/bin", home / "src/other/bin", home, home / "absent", ".", ""]
    text = "tool; linked; own; ls %s 2>/dev/null; true" % " ".join(map(str, [*hidden, home / "at-home"]))
    assert run_with(owner, folders, text) == "tool\nlinked\nown\n"


def test_each_link_on_the_way_to_a_program_is_there(owner):
    ways = owner.home / "ways"
    put(owner, ways / "real/1/bin/far", "#!/bin/sh\necho far", 0o755)
    put(owner, ways / "real/1/key", "secret", 0o644)
    for link, target in {"first": "./second/", "second": "deep/../1", "deep": ways / "real/1"}.items():
        (ways / link).symlink_to(target)
    (ways / "loop").symlink_to("loop")
    text = f"far; cd {ways}; ls . real/1; readlink first second"
    assert run_with(owner, [ways / "loop", ways / "first/bin"], text).split() == (
        "far .: deep first real second real/1: bin ./second/ deep/../1".split()
    )


def test_a_tool_in_a_virtual_environment_starts(owner):
    environment = owner.home / ".local/share/pipx/venvs/tool"
    owner.command("/usr/bin/python3", "-m", "venv", "--without-pip", environment)
    put(owner, next(environment.glob("lib/*/site-packages")) / "greeting.py", "print('from the venv')")
    put(owner, environment / "bin/greet", f"#!{environment}/bin/python\nimport greeting", 0o755)
    (owner.home / "links").mkdir()
    (owner.home / "links/greet").symlink_to(environment / "bin/greet")
    assert run_with(owner, [owner.home / "links"], "greet") == "from the venv\n"


def test_the_boxs_home_may_have_the_path_of_the_real_one(owner):
    tool = put(owner, owner.home / "same/versions/1", "#!/bin/sh\necho same", 0o755)
    (owner.home / "same/bin").mkdir()
    (owner.home / "same/bin/same").symlink_to(tool)
    box = owner.project("bwrap", f'user.home = "{owner.home}";')
    for _ in range(2):
        box.run("up", env={"PATH": f"{owner.home}/same/bin:{owner.env['PATH']}"})
        assert box.sh("same && touch ~/same/bin/own && test ! -e ~/.gitconfig") == "same\n"
        box.run("stop")
    assert not (owner.home / "same/bin/own").exists()


def test_claude_code_from_npm_starts(owner):
    if owner.user or not shutil.which("claude"):
        pytest.skip("claude is not on this user's PATH")
    assert "Claude Code" in owner.run("run", "--", "claude", "--version").stdout


def test_extra_packages_come_from_a_read_only_store(owner):
    box = owner.project("bwrap", f"packages.extra = [ {package('extra')} ];").up()
    assert box.sh("extra") == "extra runs\n"
    box.sh("! touch /nix/store/new")


def profile_chain(host, target):
    profiles = host.home / ".local/state/nix/profiles"
    profiles.mkdir(parents=True)
    (profiles / "profile-7-link").symlink_to(target)
    (profiles / "profile").symlink_to("profile-7-link")
    (host.home / ".nix-profile").symlink_to(profiles / "profile")
    host.own(host.home)
    return host.home / ".nix-profile"


def test_b3_a_program_behind_profile_links_starts():
    """The daemon runs in a mount namespace that has a /nix/store, whether or not this host does."""
    with plain_host() as host:
        store = host.home / "store"
        put(host, store / "aaa-hello/bin/hello", "#!/bin/sh\necho hello from the store", 0o755)
        (store / "bbb-profile/bin").mkdir(parents=True)
        (store / "bbb-profile/bin/hello").symlink_to("/nix/store/aaa-hello/bin/hello")
        profile = profile_chain(host, "/nix/store/bbb-profile")
        mounts = [
            word
            for name in os.listdir("/")
            if name not in ("nix", "lost+found")
            for word in (
                ["--symlink", os.readlink(f"/{name}")]
                if os.path.islink(f"/{name}")
                else ["--dev-bind", f"/{name}"]
            )
            + [f"/{name}"]
        ]
        result = host.command(
            "bwrap",
            *mounts,
            "--ro-bind",
            store,
            "/nix/store",
            host.program,
            "run",
            "-c",
            f"hello; {profile}/bin/hello",
            env={"PATH": f"{profile}/bin:{os.defpath}"},
        )
        assert result.stdout == "hello from the store\n" * 2


def test_the_dev_shell_is_evaluated_once_and_entered_for_every_command(owner):
    hook = 'TOOL = %s; shellHook = "export PATH=$TOOL/bin:$PATH HOOKED=$PWD; echo >> ~/hooks; echo noise";'
    shell = DERIVATION % ("shell", SYSTEM, "true", hook % package("tool"))
    flake = '{ outputs = _: builtins.trace "EVALUATED" { devShells.%s.default = %s; }; }' % (SYSTEM, shell)
    box = owner.project("bwrap", 'sandbox.devShell = "default";', files={"flake.nix": flake})
    assert "EVALUATED" in box.run("up").stderr
    assert box.exec("tool").stdout == "tool runs\n"
    assert box.sh("echo $HOOKED $HOME; wc -l < ~/hooks") == "/home/dev/project /home/dev\n1\n"
    box.run("stop")
    assert "EVALUATED" not in box.run("up").stderr
    assert box.exec("tool").stdout == "tool runs\n"


def test_nix_works_inside_on_a_private_store(owner):
    flake = "{ outputs = _: { packages.%s.default = %s; }; }" % (SYSTEM, package("inner"))
    box = owner.project("bwrap", files={"inner/flake.nix": flake}).up()
    nix = "nix --option substituters '' --option sandbox-paths '/bin /usr /lib /lib64?'"
    assert box.sh(f"{nix} run path:./inner") == "inner runs\n"
    built = box.sh(f"{nix} build path:./inner && readlink result").strip()
    assert built.startswith("/nix/store/") and not os.path.exists(built)
    box.run("restart")
    box.sh(f"nix path-info {built} && test ! -e /nix/var/nix/daemon-socket")
