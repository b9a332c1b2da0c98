"""The `copy` source: what reaches the box, when, and what happens where both sides change."""
import os
import shutil
import subprocess

import pytest
from harness import RpcError, end_process, wait_until
from trees import in_box, numbered, on_host

ODD_NAMES = [
    "a b",
    "-rf",
    "new\nline",
    "tab\t\"'\\*?[x]",
    "ünï/çödé",
    os.fsdecode(b"latin\xe9"),
    "x" * 255,
    " ",
]


def test_every_kind_of_edit_arrives(project, backend):
    """Also case L1."""
    box = project(
        backend,
        name="a b, \"c\" 'd' &<#é:",
        files={name: name.encode(errors="replace") for name in ODD_NAMES},
        git=True,
    )
    box.write("run", "#!/bin/sh\n").chmod(0o750)
    box.write("large", os.urandom(3 << 20))
    box.write("was-file", "")
    box.write("was-folder/inner/file", "x")
    box.write("moved/deep/file", "x")
    os.utime(box.write("old", ""), (1e9, 1e9))
    (box.path / "link").symlink_to("/nowhere")
    (box.path / "empty").mkdir()
    os.mkfifo(box.path / "fifo")
    assert in_box(box) == on_host(box.path)
    assert box.sh("stat -c %Y old; ls -d empty; git log --format=%s") == "1000000000\nempty\nBegin\n"

    (box.path / "run").chmod(0o600)
    (box.path / "was-file").unlink()
    box.write("was-file/now/folder", "y")
    shutil.rmtree(box.path / "was-folder")
    box.write("was-folder", "z")
    (box.path / "moved").rename(box.path / "arrived")
    (box.path / "a b").rename(box.path / "ünï/a b")
    (box.path / "link").unlink()
    (box.path / "link").symlink_to("arrived")
    assert in_box(box) == on_host(box.path)
    box.write("arrived/deep/file", "the moved folder is still watched")
    assert in_box(box) == on_host(box.path)
    assert box.run("diff").stdout == ""

    # Edits of one size within one tick of the clock.
    for number in range(20):
        box.write("quick", f"{number:02}")
        assert box.rpc("exec", argv=["cat", "quick"])["stdout"] == f"{number:02}"


def test_many_files_at_once_merge_and_conflict_like_one(project):
    """Enough for the box to write them on several threads."""
    files = {f"d{n // 70}/f{n}": numbered(9, l5=f"file {n}") for n in range(300)}
    box = project("bwrap", files=files).up()
    assert in_box(box) == on_host(box.path)
    box.sh("sed -i s/^9/box/ d1/*; echo box > d3/f250; echo box > d4/new")
    for name, text in (files | {"d4/new": "host"}).items():
        box.write(name, text.replace("1", "host", 1))
    pushed = box.rpc("push")
    assert (pushed["conflicts"], len(pushed["merged"])) == (["d3/f250", "d4/new"], 70)
    box.run("pull", "--force")
    assert in_box(box) == on_host(box.path)
    assert (box.path / "d1/f99").read_text() == numbered(9, l1="host", l5="file 99", l9="box")


def test_ignored_files_stay_on_their_side(project):
    """With case F5's .env."""
    config = """project.source.copy = {
      includeIgnored = [ ".env.test" "build/keep.json" "data/" ];
      excludePatterns = [ "*.iso" "/private" ]; };"""
    files = {
        ".gitignore": "\ufeff.env*\r\nbuild/\r\ndata\nnode_modules\n*.log\n",
        "sub/.gitignore": "!wanted.log\n",
    }
    let_in = [".env.test", "build/keep.json", "data/a/b", "sub/wanted.log", "forced.log", "sub/private"]
    kept_out = [
        ".env",
        "build/out",
        "node_modules/x/.env.test",
        "a.log",
        "a.iso",
        "private/x",
        "mine",
        "globally",
    ]
    box = project("bwrap", config, files=files | dict.fromkeys(let_in + kept_out[:-2], "x"), git=True)
    box.git("add", "-f", "forced.log")
    box.write(".git/info/exclude", "mine\n")
    box.git("config", "core.excludesFile", box.write("../ignore", "globally\n"))
    box.write("mine", "x"), box.write("globally", "x")
    assert set(in_box(box)) == {*files, *let_in}

    built = box.run(
        "exec", "-c", "mkdir node_modules; echo y | tee node_modules/y build/out b.log mine globally"
    )
    assert built.stderr == "" and box.run("diff").stdout == ""
    box.sh("echo edited | tee forced.log data/a/b")
    assert box.json("pull")["modified"] == ["data/a/b", "forced.log"]
    assert (box.path / "build/out").read_text() == "x"

    box.write("sub/.gitignore", "private\n")
    box.git("rm", "-q", "--cached", "sub/private", "sub/wanted.log")
    box.write(".gitignore", ".env*\nbuild/\ndata\nnode_modules\n")
    assert box.sh("ls a.log node_modules/y; ls sub") == "a.log\nnode_modules/y\nwanted.log\n"


def test_rules_that_appear_outside_the_project_count_at_once(own_host):
    box = own_host.project("bwrap", git=True).up()
    (own_host.home / ".config/git").mkdir(parents=True)
    (own_host.home / ".config/git/ignore").write_text("secret\n")
    box.write("secret", "")
    box.git("config", "--global", "user.name", "Renamed")
    assert box.sh("ls; git config user.name") == "Renamed\n"


def test_a_folder_without_git(project):
    box = project("bwrap", files={".gitignore": "secret\n", "secret": "", "file": "1"})
    assert box.sh("ls -A") == ".agentbox\n.gitignore\nfile\n"
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Later"]):
        box.git(*words)
    assert box.sh("git log --format=%s; git status -s") == "Later\n"


def test_changes_on_both_sides_merge(project, backend):
    box = project(backend, files={"file": numbered(20), "other": ""}, git=True).up()
    ran = box.run("exec", "-c", "sed -i s/^20/box/ file; chmod +x file; touch other; echo > new")
    assert ran.stderr == "agentbox: changed in the box: file, new; `agentbox pull` brings them to the host\n"
    assert box.exec("true").stderr == ""
    box.write("file", numbered(20, l1="host"))
    merged = box.exec("cat", "file")
    assert (merged.stdout, merged.stderr) == (numbered(20, l1="host", l20="box"), "")
    assert (box.path / "file").read_text() == numbered(20, l1="host")

    box.write("file", numbered(20, l1="host", l10="later"))
    assert box.json("pull")["merged"] == ["file"]
    assert on_host(box.path)["file"] == (0o755, numbered(20, l1="host", l10="later", l20="box").encode())
    assert in_box(box) == on_host(box.path)


CONFLICTS = {
    "lines": ("echo box > 'd/a file'", "echo host > 'd/a file'"),
    "binary": ("printf 'a\\0\\n1\\n2\\n3\\nbox' > bin", "printf 'host\\0\\n1\\n2\\n3\\nz' > bin"),
    "both added": ("echo box > new", "echo host > new"),
    "deleted in the box": ("rm bin", "echo host > bin"),
    "deleted on the host": ("echo box > bin", "rm bin"),
    "folder replaced in the box": ("rm -r d; echo box > d", "echo host > d/new"),
    "folder replaced on the host": ("echo box > d/new", "rm -r d; echo host > d"),
}


@pytest.mark.parametrize("winner", ["box", "host"])
@pytest.mark.parametrize("kind", CONFLICTS)
def test_a_conflict_stops_exec_and_its_commands_settle_it(project, kind, winner):
    box = project("bwrap", files={"d/a file": "base\n", "bin": "a\0\n1\n2\n3\nz"})
    box.sh(CONFLICTS[kind][0])
    box.host.command("sh", "-c", CONFLICTS[kind][1], cwd=box.path)
    before = on_host(box.path)
    refused = box.exec("echo", "ran", check=125)
    assert refused.stdout == "" and on_host(box.path) == before
    box.run("up")
    box.run("pull", check=1)
    assert (
        on_host(box.path).items()
        >= {path: file for path, file in before.items() if b"host" in file[1]}.items()
    )
    line = next(line for line in refused.stderr.splitlines() if f"the {winner}'s version" in line)
    box.host.command("sh", "-c", line.split(":", 1)[1], cwd=box.path)
    assert in_box(box) == on_host(box.path)
    loser = b"host" if winner == "box" else b"box"
    assert not any(loser in content for _, content in on_host(box.path).values())


def test_concurrent_commands_all_see_the_edit(project):
    box = project("bwrap", files={"file": "old"}).up()
    box.write("file", "new")
    running = [box.popen("exec", "--", "cat", "file", stdout=subprocess.PIPE) for _ in range(40)]
    assert [process.communicate()[0] for process in running] == [b"new"] * 40


def test_an_edit_through_a_hard_link_arrives(project):
    box = project("bwrap", files={"file": "old"})
    os.link(box.path / "file", box.path.parent / "elsewhere")
    assert box.sh("cat file") == "old"
    box.write("../elsewhere", "new")
    assert box.sh("cat file") == "new"


def test_an_overflowed_queue_loses_nothing(project):
    box = project("bwrap", files={"a": "", "b": "", "sub/last": "old", "sub/theirs": "old"}).up()
    rounds = int(open("/proc/sys/fs/inotify/max_queued_events").read()) // 2 + 1
    for _ in range(rounds):
        os.utime(box.path / "a"), os.utime(box.path / "b")
    box.write("sub/last", "new")
    ran = box.run(
        "exec", "-c", f"cat sub/last; yes a b | head -{rounds} | xargs touch; echo new > sub/theirs"
    )
    assert ran.stdout == "new" and "changed in the box: sub/theirs;" in ran.stderr


def test_a_guest_without_watches_loses_nothing(project):
    box = project("vm", files={"sub/file": "old"})
    box.sh("echo 1 > /proc/sys/fs/inotify/max_user_watches", root=True)
    box.sh("mkdir -p new/deep")
    assert "new/deep/file" in box.run("exec", "-c", "echo x > new/deep/file").stderr
    assert box.json("pull")["added"] == ["new/deep/file"]


def test_it_survives_the_daemon_the_helper_and_a_stop(own_host):
    box = own_host.project("bwrap", files={"file": numbered(30)}, git=True)
    box.sh("sed -i s/^30/box/ file")
    interruptions = [
        own_host.kill_daemon,
        lambda: box.run("stop"),
        lambda: box.run("exec", "-c", "kill -9 -1", check=False),
    ]
    expected = {"l30": "box"}
    for number, interrupt in zip((1, 10, 20), interruptions):
        interrupt()
        expected[f"l{number}"] = "host"
        box.write("file", numbered(30, **expected | {"l30": 30}))
        ran = box.exec("cat", "file")
        assert ran.stdout == numbered(30, **expected) and "changed" not in ran.stderr
    box.run("pull")
    assert (box.path / "file").read_text() == numbered(30, **expected)


@pytest.mark.parametrize("removal", ["rm -rf project", "mv project aside"])
def test_a_copy_that_was_removed_comes_back_and_deletes_nothing(project, removal):
    box = project("bwrap", files={"file": "x"}, git=True)
    box.sh(f"cd; {removal}")
    box.exec("test", "-e", "file")
    box.sh("cd; rm -rf project")
    assert box.json("pull")["deleted"] == []
    assert box.sh("cat file; git log --format=%s") == "xBegin\n"


def test_a_power_cut_in_the_box_undoes_no_host_edit(project):
    box = project("vm", files={"file": "first"})
    box.sh("sync")
    box.write("file", "second")
    box.write("new", "new")
    box.run("exec", "--root", "-c", "echo b > /proc/sysrq-trigger", check=False)
    wait_until(lambda: box.status()["state"] != "running")
    box.run("pull")
    assert in_box(box) == on_host(box.path) == {"file": (0o644, b"second"), "new": (0o644, b"new")}


@pytest.mark.parametrize("then", ["undoes it", "edits again"])
def test_what_an_interrupted_push_wrote_is_no_edit_of_the_boxs(own_host, then):
    files = {"a-gone": "x", "a-plain": numbered(20)}
    box = own_host.project("bwrap", files=files, git=True)
    box.sh("echo box > mine")
    (copy,) = (path.parent for path in own_host.state.rglob("mine"))
    (box.path / "a-gone").unlink()
    box.write("a-plain", numbered(20, l1="first"))
    box.write("a-new", "first")
    # It takes long enough to send that the daemon can be killed before the box has answered.
    os.truncate(box.write("b-large", ""), 16 << 30)
    daemon = own_host.daemon_pid()
    with box.popen("exec", "true", stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_until(lambda: list(copy.glob(".agentbox-part-*")) and "first" in (copy / "a-plain").read_text())
        end_process(daemon)
    (box.path / "b-large").unlink()
    box.git("checkout", "-q", ".")
    (box.path / "a-new").unlink()
    if then == "edits again":
        box.write("a-plain", numbered(20, l1="second")), box.write("a-new", "second")
    expected = on_host(box.path) | {"mine": (0o644, b"box\n")}
    box.run("pull")
    assert on_host(box.path) == expected == in_box(box)


def test_a_damaged_store_overwrites_nothing(own_host):
    box = own_host.project("bwrap", files={"same": "x", "both": "base"})
    box.sh("echo box > both")
    box.run("stop")
    for pack in own_host.state.rglob("workspace-0*"):
        os.truncate(pack, pack.stat().st_size // 2)
    assert "conflict: both changed" in box.exec("true", check=125).stderr
    box.run("pull", "--force")
    assert in_box(box) == on_host(box.path) == {"same": (0o644, b"x"), "both": (0o644, b"box\n")}


def test_the_store_is_folded_and_keeps_its_bases(own_host):
    box = own_host.project("bwrap", files={"file": numbered(20)})
    box.sh("sed -i s/^20/box/ file")
    for number in range(40):
        box.write("busy", str(number))
        box.rpc("exec", argv=["true"])
    box.run("stop")
    assert len(list(own_host.state.rglob("workspace-0*"))) < 20
    box.write("file", numbered(20, l1="host"))
    assert box.sh("cat file busy") == numbered(20, l1="host", l20="box") + "39"


def test_a_restored_box_gets_later_edits_and_forks_pull_apart(project, backend):
    box = project(backend, files={"file": "before", "gone": ""}, git=True).up()
    box.run("snapshot", "save", "early")
    box.write("file", "after")
    (box.path / "gone").unlink()
    box.sh("echo pulled > pulled")
    box.run("pull")
    box.run("snapshot", "restore", "early")
    assert box.run("pull").stdout == "Nothing new in the box.\n"
    assert in_box(box) == on_host(box.path) == {"file": (0o644, b"after"), "pulled": (0o644, b"pulled\n")}

    box.run("fork", "twin")
    for each in (box, box.sibling("twin")):
        each.sh(f"git commit -q --allow-empty -m {each.name or 'default'}")
        each.run("pull")
    assert box.git("for-each-ref", "--format=%(refname) %(subject)", "refs/agentbox") == (
        "refs/agentbox/default/main default\nrefs/agentbox/twin/main twin\n"
    )


@pytest.mark.parametrize("refresh", ["if-missing", "always"])
def test_other_refreshes(project, refresh):
    box = project("bwrap", f'project.source.refresh = "{refresh}";', files={"file": "1", "mine": ""})
    box.sh("echo work > mine")
    box.write("file", "2")
    assert box.sh("cat file") == "1"
    box.run("restart")
    assert box.sh("cat file mine") == ("2" if refresh == "always" else "1") + "work\n"
    box.write("file", "3")
    box.run("push", "file")
    assert box.sh("cat file") == "3"
    box.write("mine", "the host's")
    if refresh == "always":
        assert "pull --force" in box.run("restart", check=1).stderr
    assert box.sh("cat mine") == "work\n"


def test_source_path_marker_and_required(project):
    box = project("bwrap", 'project.source.path = "../other"; project.marker = "go.mod";')
    assert "cannot open the project's source" in box.run("up", check=1).stderr
    box.write("../other/file", "x")
    assert "holds no go.mod" in box.run("up", check=1).stderr
    with pytest.raises(RpcError, match="holds no go.mod"):
        box.rpc("exec", argv=["true"])
    box.write("../other/go.mod", "")
    assert box.up().sh("ls; echo y > file") == "file\ngo.mod\n"
    box.run("pull", "file")
    assert (box.path.parent / "other/file").read_text() == "y\n"

    optional = project("bwrap", 'project.source = { path = "../absent"; required = false; };')
    assert "not required" in optional.run("up").stderr
    assert optional.sh("ls") == ""
    assert project("bwrap", 'project = { marker = "absent"; validateMarker = false; };').up()


def test_a_moved_project_keeps_its_box(project):
    box = project("bwrap", files={"file": numbered(20)}, git=True)
    box.sh("sed -i s/^20/box/ file")
    old, box.path = box.path, box.path.rename(box.path.with_name("moved"))
    box.run("adopt", old)
    box.write("file", numbered(20, l1="host"))
    assert box.sh("cat file") == numbered(20, l1="host", l20="box")
