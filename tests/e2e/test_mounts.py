"""Mounts: who owns what, and what the box cannot change."""
import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from harness import Box, Host, flake, wait_until

SOURCE = 'project.source.type = "mount";'
ODD_NAME = "a b,c \"d' & <e> #é"
MOUNTS = (
    SOURCE
    + """
mounts = [
  { hostPath = "../data, é"; dest = "/home/dev/in/data"; }
  { hostPath = "../out"; dest = "/out"; writable = true; }
  { hostPath = "../data, é"; dest = "/home/dev/project/nested"; }
];
"""
)


def fit_virtiofsd():
    for program in (shutil.which("virtiofsd"), "/usr/libexec/virtiofsd"):
        if (
            program
            and os.path.exists(program)
            and b"--translate-uid" in subprocess.run([program, "--help"], capture_output=True).stdout
        ):
            return program
    pytest.skip("virtiofsd 1.13 or later is not installed")


def contents(folder):
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else path.is_file() and path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def refused(box, *commands):
    """Each command must fail, as root where the box has one."""
    script = "".join(f"({command}) 2>/dev/null && echo {index}\n" for index, command in enumerate(commands))
    passed = box.sh(f"cd /home/dev/project || exit\n{script}true", root=box.backend == "vm").split()
    assert [commands[int(index)] for index in passed] == []


@pytest.fixture(scope="module", params=["9p", "virtiofs", "bind"])
def mounted(request):
    server = fit_virtiofsd() if request.param == "virtiofs" else "none"
    with Host(env={"AGENTBOX_VIRTIOFSD": server}) as host:
        files = {"README": "hello\n", "scripts/pre-commit": "true\n", "../data, é/model": "weights"}
        box = host.project("bwrap" if request.param == "bind" else "vm", MOUNTS, files, ODD_NAME, git=True)
        (box.path / "../out").mkdir()
        (box.path / ".git/hooks").mkdir(exist_ok=True)
        (box.path / ".git/hooks/pre-commit").symlink_to("../../scripts/pre-commit")
        box.transport = request.param
        yield box.up()
        box.run("stop")
        assert not (box.path / "nested").exists()


def test_host_edits_are_seen_at_once(mounted):
    for text in ("one", "a longer one", "2"):
        mounted.write("edited", text)
        mounted.write("new", text).rename(mounted.path / "replaced")
        assert mounted.sh("cat edited replaced") == text * 2
    assert "Begin" in mounted.sh("git status --short && git log --oneline")


def test_what_the_box_makes_is_the_host_users(mounted):
    mounted.sh("echo a > made; mkdir folder; ln -s made link; echo b > /out/result; echo c >> README")
    mounted.sh(
        "cd /home/dev/project; touch by-root; chown 5:5 by-root; chmod 4755 by-root; "
        "mknod node c 1 3; true",
        root=mounted.backend == "vm",
    )
    modes = {"made": 0o644, "folder": 0o755, "link": 0o777, "../out/result": 0o644, "by-root": None}
    for name, mode in modes.items():
        status = (mounted.path / name).lstat()
        assert (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid()), name
        assert mode in (None, stat.S_IMODE(status.st_mode)), name
    assert not (mounted.path / "by-root").stat().st_mode & stat.S_ISUID
    assert not (mounted.path / "node").exists()
    assert (mounted.path / "README").read_text() == "hello\nc\n"
    assert mounted.sh("stat -c %u README by-root; id -u").split() == [mounted.sh("id -u").strip()] * 3


def test_read_only_mounts_resist_a_remount(mounted):
    assert mounted.sh("cat ~/in/data/model nested/model; touch ~/in/mine") == "weights" * 2
    refused(
        mounted,
        "mount -o remount,rw /home/dev/in/data; echo x > /home/dev/in/data/model",
        "rm /home/dev/in/data/model",
        "touch nested/new",
    )
    assert contents(mounted.path / "../data, é") == {"model": b"weights"}


def test_git_and_config_resist_root(mounted):
    watched = (".git", ".agentbox", "scripts")
    before = [contents(mounted.path / name) for name in watched]
    refused(
        mounted,
        "echo x > .git/hooks/post-merge",
        "echo x >> .git/config",
        "echo x > .git/commondir",
        "echo x >> .agentbox/flake.nix",
        "mv .git old",
        "mv .agentbox old",
        "rm -r .git",
        "ln .git/config alias",
        "umount .git",
        "echo x > .git/hooks/pre-commit",
        "mv scripts old",
        "rm scripts/pre-commit",
        "chmod 777 .git/config",
        "mv README .git/config",
    )
    assert [contents(mounted.path / name) for name in watched] == before


def test_protection_follows_the_host_without_a_daemon(mounted):
    mounted.host.run("daemon", "stop")
    mounted.write("scripts/new", "replaced\n").rename(mounted.path / "scripts/pre-commit")
    shutil.rmtree(mounted.path / ".git", ignore_errors=True)
    wait_until((mounted.path / ".git").exists)
    refused(mounted, "echo x > scripts/pre-commit", "mkdir -p .git/hooks/new", "rmdir .git")
    assert (mounted.path / "scripts/pre-commit").read_text() == "replaced\n"


def test_check_covers_each_mount(mounted):
    lines = {line["name"]: line for line in mounted.json("check")["checks"]}
    assert lines["mount /out"]["detail"] == f"{mounted.path.parent}/out, writable, {mounted.transport}"
    assert len(mounted.status()["mounts"]) == 4
    if mounted.backend == "vm":
        mounted.sh("umount /out", root=True)
        assert "nothing is mounted at /out" in mounted.run("check", check=1).stdout


def test_a_mount_that_fails_in_the_guest_fails_up(project):
    box = project("vm", 'mounts = [ { hostPath = "data"; dest = "/etc/group"; } ];', {"data/file": ""})
    assert f"cannot mount {box.path}/data at /etc/group" in box.run("up", check=1).stderr
    assert box.status()["state"] == "failed"


# Which paths are protected does not depend on the backend, so the quick one serves from here on.


def test_an_absent_git_cannot_be_made_and_leaves_no_litter(project):
    box = project("bwrap", SOURCE)
    other = box.up().sibling("other").up()
    box.run("stop")
    refused(other, "git init -q", "rmdir .git", "touch .git/config")
    other.run("stop")
    assert os.listdir(box.path) == [".agentbox"]
    box.up().git("init", "-q")
    refused(box, "echo x >> .git/config")
    box.run("stop")
    assert (box.path / ".git/config").exists() and not (box.path / ".git").stat().st_mode & stat.S_ISVTX


@pytest.mark.parametrize("form", ["link", "file", "dangling"])
def test_a_git_folder_elsewhere_in_the_project(project, form):
    box = project("bwrap", SOURCE, {"meta/note": ""}, git=True)
    (box.path / ".git").rename(box.path / ("../away" if form == "dangling" else "meta/repo"))
    if form == "file":
        box.write(".git", "gitdir: meta/repo\r\n")
    else:
        (box.path / ".git").symlink_to("meta/repo")
    before = contents(box.path)
    refused(
        box.up(),
        "rm .git",
        "ln -sfn meta .git/x",
        "echo x > .git",
        "mv meta old",
        "mv meta/repo meta/old",
        "mkdir -p meta/repo/hooks/new",
        "echo x >> meta/repo/config",
    )
    box.sh("touch meta/note")
    box.run("stop")
    assert {k: v for k, v in contents(box.path).items() if "flake.lock" not in k} == before


def test_a_linked_worktree(project, host):
    main = project("bwrap", SOURCE, git=True)
    main.git("worktree", "add", "-q", "../linked")
    box = Box(host, main.path.with_name("linked"), "bwrap")
    box.run("up", "--yes")
    assert box.sh("git branch --show-current") == "linked\n"
    refused(box, "echo x > .git", "rm .git", "git config core.fsmonitor x", f"ls {main.path}/.agentbox")
    box.destroy()

    claimant = project("bwrap", SOURCE, {".git": (box.path / ".git").read_text()})
    assert len(claimant.up().status()["mounts"]) == 1


def test_submodules(project):
    library, box = project("bwrap", git=True), project("bwrap", SOURCE, git=True)
    for name in ("libs/used", "libs/unused"):
        box.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", library.path, name)
    box.git("submodule", "-q", "deinit", "-f", "libs/unused")
    refused(
        box.up(),
        "echo x > libs/used/.git",
        "mv libs/used libs/old",
        "mv libs old",
        "mkdir libs/unused/.git",
        "rm .gitmodules",
    )
    box.sh("touch libs/used/file")


def test_a_root_flake(project):
    box = project("bwrap", files={"flake.nix": flake("bwrap", SOURCE), "nix/extra.nix": "{ }"}, allow=False)
    shutil.rmtree(box.path / ".agentbox")
    box.run("up", "--yes")
    refused(
        box,
        "echo x >> flake.nix",
        "rm flake.nix",
        "echo x > nix/extra.nix",
        "mv nix old",
        "mkdir -p .agentbox; touch .agentbox/flake.nix",
    )
    box.run("stop")
    assert set(os.listdir(box.path)) - {"flake.lock"} == {"flake.nix", "nix"}


def test_a_project_inside_a_writable_mount(project):
    box = project(
        "bwrap",
        'mounts = [ { hostPath = "../.."; dest = "/all"; writable = true; } ];',
        name="group/project",
        git=True,
    )
    refused(
        box.up(),
        "mv /all/group /all/old",
        "mv /all/group/project /all/group/old",
        "echo x >> /all/group/project/.git/config",
        "rm /all/group/project/.agentbox/flake.nix",
        "mkdir -p /all/group/project/.git/new",
    )
    box.sh("touch /all/group/project/file")


def test_writable_git_opens_git_alone(project):
    box = project("bwrap", SOURCE + "project.source.mount.writableGit = true;", git=True).up()
    box.sh("git -c user.name=A -c user.email=a@example.invalid commit -q --allow-empty -m Inside")
    assert box.git("log", "-1", "--format=%s") == "Inside\n"
    refused(box, "echo x >> .agentbox/flake.nix")


@pytest.mark.parametrize(
    "mounts, message",
    [
        ('{ hostPath = "missing"; dest = "/m"; }', "missing does not exist"),
        ('{ hostPath = "data/file"; dest = "/m"; }', "is not a folder"),
        ('{ hostPath = "outward"; dest = "/m"; }', "is a link that leads out"),
        ('{ hostPath = "~"; dest = "/m"; }', "which is agentbox's own"),
        ('{ hostPath = ".agentbox"; dest = "/m"; writable = true; }', "must stay read-only"),
        ('{ hostPath = "data"; dest = "/proc"; }', "would hide the box's own /proc"),
        (
            '{ hostPath = "data"; dest = "/m"; } { hostPath = "."; dest = "/m/"; }',
            "two mounts have the dest /m",
        ),
        ('{ hostPath = "data"; dest = "/m"; } { hostPath = "."; dest = "/m/no"; }', "must be a folder"),
        ('{ hostPath = "data"; dest = "/m"; } ' * 13, "limit of 12"),
    ],
    ids=range(9),
)
def test_bad_mounts_are_refused_before_the_start(project, mounts, message):
    box = project("bwrap", f"mounts = [ {mounts} ];", {"data/file": "", "../private/key": ""})
    (box.path / "outward").symlink_to("../private")
    assert message in box.run("up", check=1).stderr


def test_a_source_that_is_not_required_may_be_missing(project):
    box = project("bwrap", SOURCE + 'project.source = { path = "../gone"; required = false; };')
    assert "The project is not mounted" in box.run("up").stderr


def test_without_user_namespaces_the_server_never_runs(host):
    plan, mark = host.root / "plan.json", host.root / "ran"
    plan.write_text("{}")
    result = host.command(
        "bwrap",
        "--unshare-user",
        "--disable-userns",
        "--uid",
        "1000",
        "--dev-bind",
        "/",
        "/",
        host.bin / "agentbox-confine",
        plan,
        "touch",
        mark,
        check=125,
    )
    assert "a writable mount is refused" in result.stderr and not mark.exists()
