"""Host shares, hooks, `check` and `adopt`."""
import os

import pytest
from harness import Box

CONFIG = """
hostShares = [
  { hostPath = "shared/single"; dest = "deep/er/single"; fileOverrides = [ "single:640" ]; }
  { hostPath = "shared/linked"; }
  { hostPath = "shared/tool"; dest = ".tool"; mode = "750"; fileOverrides = [ "./sub/to:ken:600" ]; }
  { hostPath = "shared/absent"; }
];
hooks.postCreate = "echo create $(cat ~/shared/linked) >> ~/hooks; echo made-by-hook";
hooks.postStart = ''
  echo start $(id -un) $(cat README) >> ~/hooks
  sleep 600 &
'';
checks.passes = "echo all well";
checks."needs a flag" = "echo noise; test -e ~/flag || (echo no flag >&2; exit 4)";
"""


@pytest.fixture(scope="module")
def shares(host):
    folder, store = host.home / "shared", host.root / "store"
    (folder / "tool/sub").mkdir(parents=True)
    store.mkdir()
    (store / "settings").write_text("linked\n")
    (store / "settings").chmod(0o444)
    (folder / "single").write_text("single\n")
    (folder / "linked").symlink_to(store / "settings")
    (folder / "tool/inner").symlink_to(store / "settings")
    (folder / "tool/dangling").symlink_to("nowhere")
    (folder / "tool/sub/to:ken").write_text("token\n")
    (folder / "tool/run").write_text("")
    (folder / "tool/run").chmod(0o755)
    return folder


@pytest.fixture(scope="module", params=["vm", "bwrap"])
def prepared(request, host, shares):
    box = host.project(request.param, CONFIG, {"README": "readme"})
    yield box.up()
    box.destroy()


def test_shares_arrive_as_content_with_their_modes(prepared):
    assert prepared.sh("cd; cat deep/er/single shared/linked .tool/inner") == "single\nlinked\nlinked\n"
    modes = prepared.sh("cd; stat -c %a deep/er/single shared/linked .tool .tool/sub/to:ken .tool/run")
    assert modes.split() == ["640", "644", "750", "600", "755"]
    assert prepared.sh('cd; find deep shared .tool -type l -o ! -user "$(id -u)" -o -name absent') == ""


def test_check_gives_a_line_each(prepared):
    failed = prepared.run("check", check=1).stdout.splitlines()
    assert [line.split()[0] for line in failed].count("FAILED") == 1
    assert any("needs a flag" in line and line.endswith("exit status 4: no flag") for line in failed)
    prepared.sh("touch ~/flag")
    report = prepared.json("check")
    names = ["ssh"] * (prepared.backend == "vm") + ["workspace", "needs a flag", "passes"]
    assert report["ok"] and [line["name"] for line in report["checks"]] == names
    assert report["checks"][-1] == {"name": "passes", "ok": True, "detail": "all well"}


def test_hooks_run_once_and_a_moved_project_keeps_its_box(prepared, shares):
    host, old = prepared.host, prepared.path
    assert "made-by-hook" in prepared.run("logs").stdout
    host.kill_daemon()
    first = prepared.up().sh("cat ~/hooks; echo mine > ~/.tool/mine").splitlines()
    assert first == ["create linked", f"start {prepared.sh('id -un').strip()} readme"]

    prepared.path = old.rename(old.with_name("moved"))
    (shares / "tool/later").write_text(prepared.backend)
    assert prepared.json("adopt", "../project/") == {
        "from": str(old),
        "project": str(prepared.path),
        "boxes": ["default"],
        "approved": True,
    }
    assert str(old) not in [box["project"] for box in host.rpc("list")["boxes"]]
    prepared.write("README", "moved")
    assert prepared.up().sh("cat ~/hooks").splitlines() == first + [first[1].replace("readme", "moved")]
    assert prepared.sh("cat ~/.tool/mine ~/.tool/later") == "mine\n" + prepared.backend


def test_a_failing_hook_fails_up_until_it_passes(project):
    box = project(
        "bwrap",
        """hooks.postCreate = "echo trying; test -e ~/ready; echo once >> ~/hooks";
                              hooks.postStart = "echo started >> ~/hooks";""",
    )
    for _ in range(2):
        error = box.run("up", check=1).stderr
        assert "hooks.postCreate failed" in error and "trying" in error
    box.sh("touch ~/ready")
    assert box.up().up().sh("cat ~/hooks") == "once\nstarted\n"


def test_a_share_that_cannot_be_copied_fails_up(project, host):
    os.mkfifo(host.home / "a-fifo")
    box = project("bwrap", 'hostShares = [ { hostPath = "a-fifo"; } ];')
    assert "cannot share ~/a-fifo: it is neither" in box.run("up", check=1).stderr


def test_a_share_that_the_box_cannot_write_locks_nobody_out(project, host, shares):
    box = project("bwrap", 'hostShares = [ { hostPath = "shared/single"; } ];')
    box.sh("chmod 500 ~/shared")
    assert "cannot share ~/shared/single: cannot write" in box.run("restart").stderr
    box.sh("chmod 700 ~/shared")


def test_adopt_refuses_what_would_lose_a_box_and_approves_nothing_new(project, host):
    box, other = project("bwrap").up(), project("bwrap").up()
    assert "still holds a project" in other.run("adopt", box.path, check=1).stderr
    assert "no such box" in other.run("adopt", "/no/such/folder", check=1).stderr
    moved = Box(host, box.path.rename(box.path.with_name("moved")), "bwrap")
    assert 'already has a box "default"' in other.run("adopt", box.path, check=1).stderr
    box.path.symlink_to(moved.path)
    moved.write(".agentbox/extra.nix", "{ }")
    assert moved.json("adopt", box.path)["approved"] is False
    assert "not approved" in moved.run("up", check=1).stderr
    moved.destroy()
