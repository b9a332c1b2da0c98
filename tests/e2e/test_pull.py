"""diff, pull, push and cp, and the refusal to lose work."""
import os
import shutil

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
    box = project("bwrap", files={".gitignore": ".env\nvendor\n", ".env": "secret"}, git=True)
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

    box.sh(": > .gitignore; echo theirs > .env; mkdir vendor; echo > vendor/x")
    assert box.json("pull", ".env", "vendor")["ignored"] == [".env", "vendor/x"]
    box.sh("rm .env")
    pulled = box.run("pull")
    assert "no longer keeps .env out of the box" in pulled.stderr and "vendor/x" in pulled.stdout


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
    "tag": "git tag work $(git commit-tree -m work HEAD^{tree})",
    "stashes": "for n in work more; do echo $n > file; git stash -qm $n; done",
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
