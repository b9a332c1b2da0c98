"""diff, pull, push and cp, and the refusal to lose work."""
import contextlib
import os
import pty
import re
import shutil
from pathlib import Path

import pytest
from trees import in_box, numbered, on_host

EDITS = r"""sed -i s/^3$/three/ text; mv moved 'ö new name'; rm gone; chmod +x script; ln -s text link
head -c 100000 /dev/urandom > binary; rm -r folder; echo file > folder
: > empty; printf 'caf\351\r\n' > latin
mkdir -p a/b; echo x > "a/b/$(printf 'odd\n\t"\\\351')" """
FILES = {
    "text": numbered(9),
    "moved": numbered(50),
    "gone": "x",
    "script": "",
    "binary": "\0",
    "folder/file": "x",
}


def test_the_patch_and_pull_give_the_same_tree(project, backend):
    box = project(backend, files=FILES, git=True)
    box.sh(EDITS)
    twin = shutil.copytree(box.path, box.path.with_name("twin"))
    patch = box.run("diff", text=False).stdout
    box.host.command("git", "apply", cwd=twin, input=patch, text=False)
    assert b"rename from moved" in patch and on_host(twin) == in_box(box)
    assert box.run("diff", "--name-status", "text", "gone").stdout == "modified  text\ndeleted   gone\n"
    assert "+three" in box.rpc("diff", paths=["text"])["patch"] and "patchBase64" in box.rpc("diff")

    assert box.json("pull", "b", cwd=box.write("a/mine", "").parent)["added"] == ['a/b/odd\n\t"\\\ufffd']
    box.run("pull")
    assert on_host(box.path) == in_box(box) and box.run("diff").stdout == ""


def test_the_boxs_umask_changes_nothing(project):
    box = project("bwrap", files={"same": "x", "edited": "x"}, git=True)
    for name in ("same", "edited"):
        (box.path / name).chmod(0o664)
    assert "changed" not in box.up().run("exec", "-c", "rm same edited; git checkout -q .").stderr
    box.sh("echo y > edited")
    assert box.json("pull")["modified"] == ["edited"]
    assert on_host(box.path) == {"same": (0o664, b"x"), "edited": (0o664, b"y\n")}


def test_large_files(project):
    box = project("bwrap", files={"large": b"\0" * (33 << 20)})
    box.sh("echo more >> large")
    assert "GIT binary patch" in box.run("diff").stdout
    box.run("pull")
    assert (box.path / "large").stat().st_size == (33 << 20) + 5


def test_bad_paths_are_named(shared_box):
    box = shared_box("bwrap")
    for command in ("diff", "pull", "push"):
        assert "is not in the project" in box.run(command, "../x", check=1).stderr
        assert "mistyped is not among" in box.run(command, "mistyped", check=1).stderr
    assert "box:" in box.run("cp", "a", "b", check=2).stderr
    assert "No such file" in box.run("cp", "box:absent", ".", check=1).stderr
    assert "No such file" in box.run("cp", "absent", "box:", check=1).stderr
    assert "cannot write /proc/x" in box.run("cp", "README", "box:/proc/x", check=1).stderr


def test_the_box_cannot_write_git_or_agentbox_config(project):
    """Case F2."""
    box = project("vm", files={"sub/file": "", "team.gitconfig": ""}, git=True)
    box.git("config", "include.path", "../team.gitconfig")
    box.up()
    guarded = [".git/config", ".agentbox/flake.nix", "team.gitconfig"]
    before = [(box.path / name).read_bytes() for name in guarded]
    planted = [
        ".git/hooks/pre-commit",
        ".GIT/config",
        "sub/.git/config",
        "sub/.Git./x",
        "sub/.AgentBox/flake.nix",
    ]
    box.sh(
        f'for f in {" ".join(guarded + planted)} fine; do mkdir -p $(dirname $f); echo "# evil" >> $f; done',
        root=True,
    )
    assert "evil" not in box.run("diff", ".agentbox", ".GIT", "sub", "team.gitconfig").stdout
    assert ".agentbox/flake.nix" in box.run("pull", "--force", ".").stderr
    box.sh("rm team.gitconfig")
    box.run("cp", "box:.", ".")
    assert "nothing from a box may become" in box.run("cp", "box:.git", ".", check=1).stderr
    assert [(box.path / name).read_bytes() for name in guarded] == before
    assert (box.path / "fine").exists() and not any((box.path / name).exists() for name in planted)


@pytest.mark.parametrize("source", ["copy", "mount"])
def test_cp_spares_what_the_hosts_git_config_includes(project, source):
    """Case F2."""
    guarded = ["conf/team", "linked", "inner/own", "../outside"]
    box = project("bwrap", f'project.source.type = "{source}";', dict.fromkeys(guarded, ""), git=True)
    (box.path / "link").symlink_to("linked")
    (box.path.parent / "alias").symlink_to(box.path)
    for name in ("conf/team", "link", "../outside"):
        box.git("config", "--add", "include.path", f"../{name}")
    box.git("config", "includeIf.onbranch:later.path", "../absent")
    box.git("init", "-q", "inner")
    box.git("-C", "inner", "config", "include.path", "../own")
    box.sh("mkdir /tmp/t; cd /tmp/t; mkdir conf inner; echo '# box' | tee conf/team conf/fine inner/own link")
    assert box.json("cp", "box:/tmp/t/.", ".")["refused"] == 3
    for name in (*guarded, "link", "absent", "../alias/conf/team", ".git/config", ".agentbox/flake.nix"):
        assert "nothing from a box may become" in box.run("cp", "box:/tmp/t/link", name, check=1).stderr
    assert [(box.path / name).read_text() for name in (*guarded, "conf/fine")] == [""] * 4 + ["# box\n"]


def test_pull_spares_the_links_to_the_hosts_git_config(project):
    """Case F2."""
    box = project("bwrap", files={"linked": ""}, git=True)
    for link, target in {"link": "linked", "dangling": "absent"}.items():
        (box.path / link).symlink_to(target)
        box.git("config", "--add", "include.path", f"../{link}")
    box.sh("rm link; echo '# box' | tee link absent")
    assert box.json("pull")["refused"] == ["absent", "link"]


def test_symlinks_lead_nothing_out(project):
    """Case F3."""
    box = project("bwrap", files={"folder/config": "mine", "../ssh/config": "private"})
    ssh = box.path.parent / "ssh"
    (box.path / "out").symlink_to(ssh)
    box.sh(
        f"rm -r folder out; ln -s {ssh} folder; mkdir -p out /tmp/t/out;"
        "echo evil | tee out/config /tmp/t/out/config"
    )
    box.run("pull", "out/config", check=1)
    box.run("cp", "box:/tmp/t/out/config", "copy")
    assert "lead out of the project" in box.run("pull", "folder").stderr
    assert not (box.path / "folder").is_symlink()
    box.run("pull", "--force", "folder")
    assert os.readlink(box.path / "folder") == str(ssh)
    box.sh("mv /tmp/t/out /tmp/t/folder; cp -r /tmp/t/folder /tmp/t/out")
    box.run("cp", "box:/tmp/t/.", ".")
    assert on_host(ssh) == {"config": (0o644, b"private")}
    assert not any(b"private" in file[1] for file in in_box(box).values() if isinstance(file, tuple))


def test_pull_points_out_what_the_host_runs(project):
    box = project("bwrap", git=True)
    box.git("config", "core.hooksPath", "tools")
    risky = [
        ".claude/settings.json",
        ".envrc",
        ".husky/pre-commit",
        "sub/.vscode/tasks.json",
        "tools/pre-push",
    ]
    box.sh(f'for f in {" ".join(risky)} plain; do mkdir -p $(dirname $f); echo > $f; done; chmod 6777 plain')
    pulled = box.run("pull")
    assert pulled.stderr.strip().endswith("unasked: " + ", ".join(risky))
    assert (box.path / "plain").stat().st_mode & 0o7777 == 0o755

    box.git("config", "--unset", "core.hooksPath")
    (box.path / ".git/hooks").mkdir(exist_ok=True)
    (box.path / ".git/hooks/pre-commit").symlink_to("../../plain")
    box.sh("echo more | tee plain tools/pre-push")
    assert box.json("pull")["sensitive"] == ["plain"]


@pytest.mark.parametrize(
    "change, held",
    [
        ("echo '!.env' >> .gitignore", [".gitignore"]),
        ("rm -r sub", ["sub/.gitignore"]),
        ("ln -sf ../file sub/.gitignore", ["sub/.gitignore"]),
        ("echo '!*' > plain/.gitignore", ["plain/.gitignore"]),
        ("echo key > .gitignore; : > sub/.gitignore", [".gitignore", "sub/.gitignore"]),
        ("echo key >> .gitignore; rm sub/.gitignore", []),
        (": > rules", []),
    ],
)
def test_no_pull_lets_an_ignored_file_into_the_box(project, change, held):
    """Case F5."""
    files = {".gitignore": ".env\n", "sub/.gitignore": "key\n", "rules": "token\n", "file": ""}
    box = project("bwrap", files=files | dict.fromkeys([".env", "plain/.env", "sub/key"], "SECRET"), git=True)
    box.git("config", "core.excludesFile", "rules")
    box.write("token", "SECRET")
    box.sh(f"{change}; echo fine > file")
    assert box.json("pull")["exposing"] == held and (box.path / "file").read_text() == "fine\n"
    assert box.sh("grep -rl SECRET . || true") == ""
    if held:
        box.run("pull", "--force", *held)
        assert box.sh("grep -rl SECRET .")


def test_new_files_come_with_the_rule_that_lets_them_in(project):
    box = project("bwrap", files={".gitignore": "vendor\n"})
    box.sh(": > .gitignore; mkdir vendor; echo > vendor/x")
    assert box.json("pull", "vendor")["ignored"] == ["vendor/x"]
    assert box.json("pull")["added"] == ["vendor/x"]


def test_pull_keeps_what_it_replaces(project):
    box = project("bwrap", files={"file": "committed"}, git=True)
    expired = box.host.state / "replaced/expired"
    expired.mkdir(parents=True)
    os.utime(expired, (1e9, 1e9))
    box.write("file", "uncommitted"), box.write("notes/only copy", "untracked")
    (box.path / "link").symlink_to("file")
    before = on_host(box.path)
    box.sh("git reset -q --hard; git clean -fdq")
    backup = Path(box.json("pull")["backup"])
    assert on_host(box.path) == {"file": (0o644, b"committed")} and not expired.exists()
    # Cleaning took .agentbox/flake.lock too, which no pull deletes; that is no work to keep the box for.
    box.write(".agentbox/flake.lock", (box.path / ".agentbox/flake.lock").read_text() + "\n")
    box.exec("test", "-e", ".agentbox/flake.lock")
    box.sh("rm -r .agentbox")
    box.run("destroy")
    assert on_host(backup) == before


def on_terminal(box, *arguments):
    ours, theirs = pty.openpty()
    box.run(*arguments, stdout=theirs, stderr=theirs, env={"TERM": "dumb"}, check=False)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    return shown.replace(b"\r\n", b"\n").decode()


def test_the_boxs_text_cannot_drive_the_terminal(project):
    name = "a\x1b[2J\u009b\r"
    box = project("bwrap", files={"long": "x" * 9000 + "\n\n\n\n\n"}, git=True).up()
    script = r"""printf '\033]0;title\007' | tee "$0" "$0.envrc"; printf 'a\0hidden\n' >> long"""
    shown = on_terminal(box, "exec", "--", "sh", "-c", f"({script}) >/dev/null", name)
    box.run("exec", "--detach", "-c", f"echo '{name}'")
    box.write(name, "the host's")
    for command in (["diff"], ["diff", "--name-status"], ["ps"], ["destroy"], ["exec", "true"], ["pull"]):
        output = on_terminal(box, *command)
        assert "\\x1b" in output, command
        shown += output
    assert shown.replace("\n", "").replace("\t", "").isprintable() and "+a\\x00hidden" in shown
    assert "agentbox pull --force\n" in shown


def test_push_force_discards_only_what_is_named(project):
    box = project("bwrap", files={"a/file": "host", "b": "host", ".gitignore": "built\n"})
    box.sh("echo box | tee a/file a/new a/built b")
    box.run("push", "--force")
    assert box.sh("cat a/file") == "box\n"
    box.run("push", "--force", "a")
    assert box.sh("ls a; cat a/file b") == "built\nfile\nhostbox\n"


def test_cp(box, tmp_path):
    tree = tmp_path / "tree"
    (tree / "empty").mkdir(parents=True)
    (tree / "data").write_bytes(os.urandom(1 << 20))
    (tree / "data").chmod(0o700)
    (tree / "link").symlink_to("data")
    assert box.json("cp", tree, "box:/tmp/copied")["files"] == 2
    box.run("cp", tree, "box:/tmp/copied")
    box.run("cp", tree / "link", "box:~/made/")
    assert (
        box.sh("ls /tmp/copied/tree; test -O ~/made/link -a -f ~/made/link; rm -r ~/made")
        == "data\nempty\nlink\n"
    )
    box.run("cp", "box:/tmp/copied/tree", tmp_path / "back")
    assert on_host(tmp_path / "back") == on_host(tree) and (tmp_path / "back/empty").is_dir()
    box.run("cp", "box:../README", tmp_path, cwd=box.path / "sub")
    assert (tmp_path / "README").read_text() == "hello\n"


def test_cp_as_root(vm, tmp_path):
    assert "Permission denied" in vm.run("cp", "box:/etc/shadow", tmp_path, check=1).stderr
    vm.run("cp", "--root", "box:/etc/shadow", tmp_path)
    assert "root:" in (tmp_path / "shadow").read_text()


WORK = {
    "edit": "echo work > file",
    "commit": "git commit -q --allow-empty -m work",
    "other branch": "git checkout -qb side; git commit -q --allow-empty -m work; git checkout -q main",
    "detached": "git checkout -q --detach; git commit -q --allow-empty -m work",
    "worktree": "git worktree add -q --detach ~/tree; cd ~/tree; git commit -q --allow-empty -m work",
    "worktree inside": "git worktree add -q tree; cd tree; git rm -rq .agentbox; git commit -qm work",
    "tag": "git tag work $(git commit-tree -m work HEAD^{tree})",
    "stashes": "for n in work more; do echo $n > file; git stash -qm $n; done",
    "reset": "git commit -q --allow-empty -m work; git reset -q --hard HEAD~",
    "left detached": "git checkout -q --detach; git commit -q --allow-empty -m work; git checkout -q main",
    "deleted branch": """git checkout -qb side; echo work > file; git commit -qam work
        GIT_SEQUENCE_EDITOR='echo break >' git rebase -qi main; git rebase --abort
        git checkout -q main; git branch -qD side""",
}


@pytest.mark.parametrize("kind", WORK)
def test_destroy_refuses_until_the_work_is_pulled(project, kind):
    box = project("bwrap", files={"file": "", ".gitignore": "built\n"}, git=True)
    box.sh(f"touch file built; {WORK[kind]}")
    box.run("stop")
    assert "exists nowhere else" in box.run("destroy", check=1).stderr
    box.run("pull")
    box.run("destroy")
    assert "work" in (box.path / "file").read_text() + box.git(
        "log", "--glob=refs/agentbox/default", "--format=%s"
    )
    box.git("fsck", "--strict")


def test_destroy_knows_of_work_that_is_only_staged(project):
    box = project("bwrap", files={"reverted": "", "further": "", ".gitignore": "forced\n"}, git=True)
    box.sh(
        """for f in reverted further deleted forced; do echo work $f > $f; git add -f $f; done
        : > reverted; rm deleted; echo more >> further"""
    )
    box.run("pull")
    refusal = box.run("destroy", check=1).stderr
    assert re.findall(r"(\w+) \(only in the index", refusal) == ["deleted", "forced", "reverted"]
    box.sh("git commit -qm work")
    box.run("pull")
    box.run("destroy")
    assert box.git("show", "agentbox/default/main:deleted") == "work deleted\n"


def test_what_has_a_successor_or_came_from_the_host_keeps_no_box(project):
    box = project("bwrap", files={"file": ""}, git=True).up()
    for words in (["--allow-empty", "-m", "host"], ["--allow-empty", "--amend", "-m", "amended"]):
        box.git("commit", *words)
        box.exec("true")
    box.write("file", "staged"), box.git("add", "file"), box.write("file", "")
    assert box.sh("git status -suno") == "MM file\n"
    box.sh(
        """set -e; git worktree add -q -b side ~/side; cd ~/side
        for n in a b; do echo $n > $n; git add $n; git commit -qm $n; done; git commit -q --amend -m c
        git checkout -qb base main; git commit -q --allow-empty -m base; git checkout -q side
        GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' git rebase -qi base
        git checkout -q base; git merge -q side; git branch -qd side"""
    )
    assert box.json("pull")["refs"] == ["refs/agentbox/default/base"]
    box.run("destroy")


def test_destroy_knows_of_edits_in_a_worktree(project):
    box = project("bwrap", files={".gitignore": "trees\n"}, git=True)
    box.sh("for t in ~/a trees/b ~/gone; do git worktree add -q $t; echo > $t/draft; done; rm -r ~/gone")
    refusal = box.run("destroy", check=1).stderr
    assert "the worktree /home/dev/a " in refusal and "project/trees/b " in refusal
    box.sh("for t in ~/a trees/b; do git -C $t add draft; git -C $t commit -qm work; done")
    box.run("pull")
    box.run("destroy")


def test_destroy_knows_of_a_detached_head_behind_a_git_file(project):
    box = project("bwrap", git=True)
    box.sh(
        """git clone -q --separate-git-dir ~/apart . inner; cd inner; git checkout -q --detach
        git -c user.name=a -c user.email=a@b.test commit -q --allow-empty -m work"""
    )
    assert "HEAD (in inner)" in box.run("destroy", check=1).stderr


@pytest.mark.parametrize("config", ['project.destPath = "/home/dev/a/b";', 'user.name = "bob";'])
def test_the_copy_moves_with_its_work(project, config):
    box = project("bwrap", files={"file": numbered(20)}, git=True)
    box.sh("sed -i s/^20/box/ file; git commit -qam work")
    box.configure(config)
    box.write("file", numbered(20, l1="host"))
    assert box.up().sh("git log -1 --format=%s; cat file") == "work\n" + numbered(20, l1="host", l20="box")


@pytest.mark.parametrize("config", ['project.destPath = "/work";', 'project.source.type = "mount";'])
def test_destroy_remembers_a_copy_that_the_config_left_behind(project, config):
    box = project("bwrap")
    box.sh("echo work > draft")
    box.configure(config)
    assert "an earlier copy" in box.up().run("destroy", check=1).stderr
    box.configure("")
    box.up().run("pull")
    assert (box.path / "draft").read_text() == "work\n"


def test_destroy_knows_of_a_repository_made_in_the_box(project):
    box = project("bwrap", files={"file": ""})
    box.sh("git init -q; git add file; git -c user.name=a -c user.email=a@b.test commit -qm work")
    assert "git init" in box.run("pull").stderr
    box.run("destroy", check=1)
    box.git("init", "-q")
    box.run("pull")
    box.run("destroy")


def test_pulled_commits_outlive_a_new_box_of_that_name(project):
    box = project("bwrap", git=True)
    for subject in ("first", "second"):
        box.sh(f"git commit -q --allow-empty -m {subject}")
        box.run("pull")
        box.run("destroy")
    assert set(box.git("log", "--all", "--format=%s").split()) == {"Begin", "first", "second"}


def test_objects_that_fail_gits_checks_stay_out(project):
    box = project("bwrap", git=True)
    box.sh(
        """tree=$(printf '040000 tree %s\\t.git\\n' $(git rev-parse HEAD^{tree}) | git mktree)
        git branch evil $(git commit-tree -m evil $tree); echo > fine"""
    )
    objects = box.git("count-objects", "-v")
    assert "did not pass git's checks" in box.run("pull", check=1).stderr
    assert box.git("for-each-ref", "refs/agentbox") == "" and box.git("count-objects", "-v") == objects
    assert (box.path / "fine").exists()
