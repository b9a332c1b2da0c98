"""Throw-away boxes: `run` and the method "lease"."""
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import time

import pytest
from harness import Host, wait_until
from sandboxes import plain_host, sleepers

FILES = {"README": "hello\n", "sub/old": "old\n", ".gitignore": ".env\n", ".env": "secret"}


@pytest.fixture(scope="module", params=["user", "root"])
def owner(request):
    if request.param == "root" and os.geteuid() != 0:
        pytest.skip("needs root")
    with (plain_host if request.param == "user" else Host)() as host:
        yield host


def plain_project(host, git=True, **options):
    """A project with no config."""
    box = host.project(files=FILES, allow=False, **options)
    subprocess.run(["rm", "-r", box.path / ".agentbox"], check=True)
    if git:
        for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Begin"]):
            box.git(*words)
    return box


def tree(path):
    return {entry: entry.is_file() and entry.read_bytes() for entry in path.rglob("*")}


def patches(host):
    return set(host.state.glob("patches/*"))


def throwaways(host):
    return [box for box in host.json("list")["boxes"] if box["name"].startswith("run-")]


def assert_nothing_left(host):
    wait_until(lambda: not throwaways(host) and not os.listdir(host.state / "boxes"), 15)
    assert not [name for name in os.listdir(host.json("daemon", "status")["run"]) if "sandbox" in name]
    wait_until(lambda: host.processes() == [host.daemon_pid()], 5, "only the daemon is left")


def test_changes_become_a_patch_outside_the_project(host, backend):
    box = plain_project(host, name="it's a project")
    before = tree(box.path)
    text = "test ! -e ../.env && echo new >> ../README && rm old && printf '\\0\\1' > blob; pwd; exit 3"
    result = box.run("run", "--backend", backend, "-c", text, cwd=box.path / "sub", check=3)
    assert result.stdout == "/home/dev/project/sub\n" and "changed 3 files" in result.stderr
    assert tree(box.path) == before and not throwaways(host)
    host.command(*shlex.split(re.search(r"git -C .*", result.stderr)[0]))
    assert box.git("status", "--porcelain") == " M README\n D sub/old\n?? sub/blob\n"
    assert (box.path / "sub/blob").read_bytes() == b"\0\1"


def test_a_folder_without_git_or_nix_works():
    with Host() as host:
        (host.root / "bin").mkdir()
        (host.root / "bin/bwrap").symlink_to("/usr/bin/bwrap")
        host.run("list", env={"PATH": f"{host.bin}:{host.root}/bin"})
        box = plain_project(host, git=False)
        assert box.run("run", "--", "cat", "README", "-", input="piped").stdout == "hello\npiped"
        assert_nothing_left(host)


def test_the_patch_applies_to_a_project_inside_a_repository(host):
    box = host.project(files=FILES, allow=False)
    host.command("git", "init", box.path.parent)
    result = box.run("run", "-c", "echo new > README; echo closed > closed; chmod 0 closed")
    host.command(*shlex.split(re.search(r"git -C .*", result.stderr)[0]))
    assert [(box.path / name).read_text() for name in ("README", "closed")] == ["new\n", "closed\n"]


def test_a_box_whose_changes_cannot_be_saved_is_kept(own_host):
    box = plain_project(own_host)
    own_host.run("list")
    (own_host.state / "patches").write_text("in the way")
    failure = box.run("run", "-c", "echo work > new", check=125).stderr
    own_host.command(*shlex.split(failure.splitlines()[-1]))
    assert (box.path / "new").read_text() == "work\n"
    own_host.run("daemon", "stop")
    assert len(throwaways(own_host)) == 1


def test_no_change_or_discard_leaves_no_patch(owner):
    box, before = plain_project(owner), patches(owner)
    assert box.run("run", "-c", "touch README ~/elsewhere; echo x > .env; setsid sleep 7011 &").stderr == ""
    assert box.run("run", "--discard", "--", "rm", "README").stderr == ""
    assert patches(owner) == before and (box.path / "README").exists() and not sleepers(7011)
    assert_nothing_left(owner)


def test_exit_statuses_are_those_of_exec(owner):
    box = plain_project(owner)
    box.run("run", "--", "no-such-program", check=127)
    box.run("run", "-c", "kill -9 $$", check=137)
    assert (
        "changed 1 file " in box.run("run", "--timeout", "0.3", "-c", "touch new; sleep 60", check=124).stderr
    )
    assert box.run("run", "-e", "A=b c", "--", "printenv", "A").stdout == "b c\n"


@pytest.mark.parametrize(
    "words, message",
    [
        (["--write", "--discard"], "choose one"),
        (["--backend", "docker"], "bwrap or vm"),
        (["--box", "named"], "a box of its own"),
        (["--allow", "not a host"], "not a host"),
        (["--root"], "has no root"),
        (["--timeout", "soon"], "seconds"),
    ],
)
def test_bad_usage_is_named(host, words, message):
    assert message in plain_project(host, git=False).run("run", *words, "--", "true", check=125).stderr
    assert not throwaways(host)


def test_a_killed_client_leaves_only_its_patch(owner):
    box, before = plain_project(owner), patches(owner)
    with box.popen(
        "run", "-c", "echo work > new; setsid sleep 7012 & sleep 7012", stdin=subprocess.DEVNULL
    ) as client:
        wait_until(lambda: len(sleepers(7012)) == 2)
        client.kill()
    assert_nothing_left(owner)
    (patch,) = patches(owner) - before
    assert "+work" in patch.read_text() and not sleepers(7012)


def test_clients_killed_at_any_moment_leave_nothing(owner):
    box = plain_project(owner)
    for round in range(24):
        with box.popen(
            "run",
            "--write" if round % 2 else "--discard",
            "--",
            "sleep",
            "7014",
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as client:
            time.sleep(round * 0.002)
            client.kill()
    assert_nothing_left(owner)
    assert not sleepers(7014) and not (box.path / ".agentbox").exists()


def test_whatever_is_in_the_home_is_removed(owner):
    nest = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')\nos.chmod('.', 0)"
    plain_project(owner).run("run", "--cwd", "/home/dev", "--", "/usr/bin/python3", "-c", nest)
    assert_nothing_left(owner)


@pytest.mark.parametrize("ending", ["kill the daemon", "daemon stop", "stop", "restart", "destroy"])
def test_work_is_saved_however_the_box_ends(owner, ending):
    box, before = plain_project(owner), patches(owner)
    text = "echo work > new; setsid sleep 7013 & sleep 7013"
    with box.popen("run", "-c", text, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as client:
        wait_until(lambda: len(sleepers(7013)) == 2)
        if ending == "kill the daemon":
            owner.kill_daemon()
        elif ending == "daemon stop":
            owner.run("daemon", "stop")
        else:
            box.run(ending, "--box", throwaways(owner)[0]["name"], check=ending != "restart")
        assert "patches" in client.communicate(timeout=60)[1] and client.returncode != 0
    wait_until(lambda: not sleepers(7013))
    assert_nothing_left(owner)
    (patch,) = patches(owner) - before
    assert "+work" in patch.read_text()


@pytest.mark.slow
def test_a_vms_work_outlasts_its_daemon(own_host):
    text = "echo work > new; git checkout -qb idea; git commit -qm Idea --allow-empty; echo ready; sleep 600"
    with plain_project(own_host).popen(
        "run", "--backend", "vm", "-c", text, stdout=subprocess.PIPE
    ) as client:
        assert client.stdout.readline() == b"ready\n"
        own_host.kill_daemon()
    wait_until(lambda: not throwaways(own_host), 120)
    assert {path.suffix for path in patches(own_host)} == {".patch", ".bundle"}


def test_a_box_with_no_work_to_save_ends_with_its_daemon(owner):
    with plain_project(owner).popen("run", "--write", "-c", "setsid sleep 7015 & sleep 7015") as client:
        wait_until(lambda: len(sleepers(7015)) == 2)
        client.send_signal(signal.SIGSTOP)
        owner.kill_daemon()
        wait_until(lambda: not sleepers(7015))
        client.kill()
    assert_nothing_left(owner)


def test_work_that_was_destroyed_by_force_is_said_to_be_lost(owner):
    box = plain_project(owner)
    with box.popen("run", "--", "sleep", "7016", stderr=subprocess.PIPE, text=True) as client:
        wait_until(lambda: sleepers(7016))
        box.run("destroy", "--force", "--box", throwaways(owner)[0]["name"])
        assert "changes went with it" in client.communicate(timeout=60)[1]


@pytest.mark.parametrize("below", ["", "sub"])
def test_commits_and_stashes_become_a_bundle(owner, below):
    """With a config in `below`, the project is only a part of its repository."""
    box = plain_project(owner)
    if below:
        box.write(f"{below}/.agentbox/flake.nix", "{ }")
    before = tree(box.path)
    text = """git checkout -qb idea && echo kept > new && git add new && git commit -qm Idea &&
        git checkout -q - && for n in 1 2; do echo $n > new && git add new && git stash -q; done"""
    result = box.run("run", "-c", text, cwd=box.path / below)
    assert "(idea, stash@0, stash@1)" in result.stderr and " apply " not in result.stderr
    assert tree(box.path) == before
    owner.command(*shlex.split(re.search(r"git -C .*", result.stderr)[0]))
    refs = re.search(r"refs/agentbox/run-\w+", result.stderr)[0]
    assert [box.git("show", f"{refs}/{name}:new") for name in ("idea", "stash@0", "stash@1")] == [
        "kept\n",
        "2\n",
        "1\n",
    ]


def test_what_a_patch_leaves_out_is_named(owner):
    text = "mkdir -p .agentbox fixture/.git; echo x | tee .agentbox/flake.nix fixture/.git/HEAD new"
    said = plain_project(owner).run("run", "-c", text).stderr
    assert "on the host: .agentbox/flake.nix" in said and "changed 1 file " in said


def test_write_goes_through_but_not_to_git_or_the_config(owner):
    box = plain_project(owner)
    before = tree(box.path)
    box.run(
        "run",
        "--write",
        "-c",
        """echo new > made; ! echo x > .git/hooks/pre-commit && ! echo x >> .git/config &&
            ! mv .git moved && ! { mkdir -p .agentbox && echo x > .agentbox/flake.nix; }""",
    )
    made = box.path / "made"
    assert (made.stat().st_uid, made.stat().st_mode & 0o7777) == (box.path.stat().st_uid, 0o644)
    assert tree(box.path) == before | {made: b"new\n"}
    assert_nothing_left(owner)


SET_ID = """
import ctypes, os, shutil
libc = ctypes.CDLL(None, use_errno=True)
shutil.copy("/bin/true", "one")
assert libc.chmod(b"one", 0o4755) < 0 and libc.syscall(452, -100, b"one", 0o4755, 0) < 0  # fchmodat2
os.write(os.open("two", os.O_CREAT | os.O_WRONLY, 0o6755), b"x")
libc.syscall(463, -100, b"one", 0, b"user.note", bytes(16), ctypes.c_size_t(16))  # setxattrat
"""


def test_write_cannot_leave_a_set_id_file(owner):
    box = plain_project(owner)
    box.run("run", "--write", "--", "/usr/bin/python3", "-c", SET_ID)
    assert [(box.path / name).stat().st_mode & 0o6000 for name in ("one", "two")] == [0, 0]
    if box.path.stat().st_uid == 0:
        assert os.listxattr(box.path / "one") == []


def test_the_home_is_never_the_project(owner):
    (owner.home / "private").write_text("secret")
    result = owner.run("run", "--", "ls", "-A")
    assert result.stdout == "" and "empty folder" in result.stderr
    assert "run it in a project" in owner.run("run", "--write", "--", "true", check=125).stderr


def test_run_alone_opens_a_shell(owner):
    ours, theirs = pty.openpty()
    with plain_project(owner).popen("run", stdin=theirs, stdout=theirs, stderr=theirs) as client:
        shown = b""
        while b"$ " not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, b"test -t 0 && test -e README && exit 42\n")
        assert client.wait(30) == 42
    os.close(ours)
    os.close(theirs)


def test_a_lease_lasts_as_long_as_its_call(own_host):
    box, before = plain_project(own_host), patches(own_host)
    with own_host.connect() as connection, connection.makefile("rb") as lines:
        request = {"jsonrpc": "2.0", "id": 1, "method": "lease", "params": {"project": str(box.path)}}
        connection.sendall(json.dumps(request).encode() + b"\n")
        ready = json.loads(next(lines))["params"]
        result = own_host.rpc("exec", project=ready["project"], box=ready["box"], command="pwd | tee new")
        assert result["stdout"] == ready["workspace"] + "\n"
    assert_nothing_left(own_host)
    assert len(patches(own_host) - before) == 1
