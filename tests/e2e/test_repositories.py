"""Git in the box: every layout of checkout, following the host, and the `git` source."""
import functools
import http.server
import threading

import pytest
from harness import Box, flake

UPSTREAM = """git init -q $FORMAT up; cd up; mkdir in out; echo 1 | tee file in/file out/file >/dev/null
git add -A; git commit -qm one; git tag -am v1 v1; echo 2 > file; git commit -qam two
git config uploadpack.allowFilter true; git branch side v1; cd ..
"""
ADD_SUBMODULE = "git -c protocol.file.allow=always submodule -q add"
LAYOUTS = {
    "plain": "git clone -q up p",
    "linked worktree": "git -C up worktree add -q ../p",
    "worktree of a bare repository": "git clone -q --bare up bare; git -C bare worktree add -q ../p",
    "separate git folder": "git clone -q --separate-git-dir apart up p",
    "git folder inside": "git clone -q up p; git -C p init -q --separate-git-dir store",
    "alternates": "git clone -q --shared up p",
    "shallow": "git clone -q --depth 1 file://$PWD/up p",
    "without blobs": "git clone -q --filter=blob:none file://$PWD/up p",
    "without trees": "git clone -q --filter=tree:0 file://$PWD/up p",
    "sparse": "git clone -q up p; git -C p sparse-checkout set --sparse-index in",
    "detached": "git clone -q up p; git -C p checkout -q --detach",
    "split index": "git clone -q up p; git -C p update-index --split-index --index-version 4",
    "sha256": "git clone -q up p",
    "unborn": "git init -q p; echo 1 > p/file; git -C p add file",
    "staged": "git clone -q up p; cd p; echo staged > in/file; git add -u; echo later > in/file",
    "submodule": f"git clone -q up p; cd p; {ADD_SUBMODULE} ../up sub; git commit -qm s",
    "inside a submodule": f"git init -q top; cd top; {ADD_SUBMODULE} $PWD/../up p",
}
STATE = """git status -s | grep -v agentbox; git rev-parse -q --verify HEAD; git symbolic-ref -q HEAD
git ls-files -s; git submodule status"""


def shell(box, text, **options):
    return box.host.command("sh", "-ec", text, **{"cwd": box.path} | options).stdout


@pytest.fixture
def checkout(host, tmp_path):
    """A box for the folder `where` that a script makes beside the repository `up`."""
    boxes = []

    def make(script, where="p", **env):
        host.command("sh", "-ec", UPSTREAM + script, cwd=tmp_path, env=env)
        boxes.append(Box(host, tmp_path / where, "bwrap"))
        boxes[-1].write(".agentbox/flake.nix", flake("bwrap"))
        boxes[-1].run("allow")
        return boxes[-1]

    yield make
    for box in boxes:
        box.destroy()


def assert_in_step(box):
    ran = box.run("exec", "-c", STATE + "; true")
    assert "behind" not in ran.stderr and "fatal" not in ran.stderr
    expected = box.host.command("sh", "-c", STATE + "; true", cwd=box.path).stdout
    assert ran.stdout == expected.replace("?? store/\n", "")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_git_works_in_every_layout(checkout, layout):
    box = checkout(
        LAYOUTS[layout],
        "top/p" if "top" in LAYOUTS[layout] else "p",
        FORMAT="--object-format=sha256" if layout == "sha256" else "",
    )
    assert_in_step(box)
    shell(box, "echo host > file; git commit -qam host")
    assert_in_step(box)
    assert (
        box.sh("test ! -e store; echo box > file; git commit -qam box; git log -1 --format='%an %ae'")
        == "Test test@example.invalid\n"
    )
    box.host.command("git", "apply", "--check", cwd=box.path, input=box.run("diff").stdout)
    (ref,) = box.json("pull")["refs"]
    assert box.git("log", "-2", "--format=%s", ref) == "box\nhost\n"
    box.run("destroy")


def test_a_submodules_commits_come_back(checkout):
    box = checkout(LAYOUTS["submodule"])
    box.sh("cd sub; echo box > file; git commit -qam inner")
    box.run("destroy", check=1)
    box.run("pull")
    assert box.git("-C", "sub", "log", "-1", "--format=%s", "agentbox/default/main") == "inner\n"
    assert (box.path / "sub/file").read_text() == "box\n"


def test_a_project_inside_a_larger_checkout(checkout):
    box = checkout(
        "git clone -q up p; cd p; printf '.env\\n/in/built\\n/file\\n' > .gitignore; touch in/.env in/built",
        "p/in",
    )
    assert (
        box.sh("ls -A; git ls-files; git cat-file --batch-all-objects --batch-check | wc -l")
        == ".agentbox\n.git\nfile\nfile\n3\n"
    )
    shell(box, "echo host > file; git commit -qam host")
    assert (
        box.sh("touch built .env; git status -s; echo box > file; git commit -qam box") == "?? .agentbox/\n"
    )
    box.host.command("git", "apply", cwd=box.path, input=box.run("diff").stdout)
    assert (box.path / "file").read_text() == "box\n"
    box.run("pull")
    shell(box, "git checkout -q file; git cherry-pick -Xsubtree=in agentbox/default/main")
    assert box.git("show", "HEAD:in/file") == "box\n"


def test_the_box_follows_until_it_has_commits_of_its_own(checkout):
    box = checkout(LAYOUTS["plain"]).up()
    for step in (
        "echo 3 > file; git add file",
        "git commit -qm three",
        "git commit -q --amend -m again",
        "git checkout -qb topic/a v1",
        "git checkout -q --detach main",
        "git branch -qD topic/a; git checkout -qb topic",
        "git tag v2; git reset -q HEAD~",
        "git checkout -qf main",
    ):
        shell(box, step)
        assert_in_step(box)
        assert box.sh("git show-ref") == box.git("show-ref")

    box.sh("echo staged > in/file; git add in/file")
    shell(box, "echo 4 > file; git commit -qam four")
    assert box.sh("git status -suno; git commit -qm mine") == "M  in/file\n"
    shell(box, "echo 5 > file; git commit -qam five")
    assert box.sh("git log -1 --format=%s; git log -1 --format=%s host/main; cat file") == "mine\nfive\n5\n"

    box.run("pull")
    shell(box, "git checkout -q in/file; git merge -q --no-edit agentbox/default/main")
    assert_in_step(box)


def test_a_reset_in_the_box_stands_until_the_hosts_head_moves(checkout):
    box = checkout(LAYOUTS["plain"])
    box.sh("git reset -q --soft HEAD~")
    shell(box, "git tag other; git branch agentbox")
    assert box.sh("git status -suno; git log --format=%s; git tag -l other") == "M  file\none\nother\n"
    shell(box, "git branch -f agentbox v1")
    assert box.sh("git log -1 --format=%s agentbox") == "one\n"
    shell(box, "echo 3 > file; git commit -qam three")
    assert_in_step(box)


def test_the_hosts_secrets_and_hooks_stay_behind(checkout):
    """Case F5."""
    box = checkout(
        LAYOUTS["plain"]
        + """; cd p; echo .env > .gitignore; git add -A; git commit -qm ignore
        echo TOKEN1 > .env; git stash -qa; echo TOKEN2 > .env; echo TOKEN3 > .git/hooks/pre-commit
        git remote set-url origin https://me:TOKEN4@example.test/r.git
        git remote add b 'https://example.test/r?k=TOKEN5'
        git config http.extraHeader TOKEN6; git config url.https://TOKEN7@example.test.insteadOf x"""
    ).up()
    box.git("remote", "add", "later", "https://TOKEN8@example.test/later")
    seen = box.sh(
        "git remote get-url origin; git remote get-url later;"
        "git cat-file --batch-all-objects --batch; find . -type f -exec cat {} +"
    )
    assert seen.startswith("https://example.test/r.git\nhttps://example.test/later\n") and "TOKEN" not in seen


def git_source(project, tmp_path, settings="", backend="bwrap", url=None, **options):
    source = f'project.source = {{ type = "git"; git.url = "{url or tmp_path / "up"}"; {settings} }};'
    return project(backend, source, **options)


@pytest.mark.parametrize("shallow", [False, True])
@pytest.mark.parametrize("ref", [None, "side", "v1", "commit", "short commit"])
def test_git_source_refs(host, project, tmp_path, ref, shallow):
    first = host.command("sh", "-ec", UPSTREAM + "git -C up rev-parse side", cwd=tmp_path).stdout.strip()
    name = {"commit": first, "short commit": first[:8]}.get(ref, ref)
    box = git_source(
        project, tmp_path, (f'git.ref = "{name}";' if ref else "") + f"git.shallow = {str(shallow).lower()};"
    )
    assert box.sh("cat file; git status -s; git log --format=%s") == (
        "1\none\n" if ref else "2\ntwo\n" + "one\n" * (not shallow)
    )


def test_git_source_keeps_its_token_on_the_host(host, project, tmp_path, backend):
    """Cases F5 and L1."""
    host.command("sh", "-ec", UPSTREAM + "git -C up update-server-info", cwd=tmp_path)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == "Basic bWU6VE9LRU4=":
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}/up/.git"
        box = git_source(
            project, tmp_path, backend=backend, url=f"http://me:TOKEN@{address}", name='a b, "c" &<#é'
        )
        seen = box.sh("git remote get-url origin; cat file; env; find . -type f -exec cat {} +")
        assert seen.startswith(f"http://{address}\n2\n") and "TOKEN" not in seen
        refused = git_source(project, tmp_path, url=f"http://me:WRONG@{address}").run("up", check=1).stderr
        assert "cannot clone" in refused and "WRONG" not in refused
        server.shutdown()


def test_git_source_refresh_keeps_work(host, project, tmp_path):
    host.command("sh", "-ec", UPSTREAM, cwd=tmp_path)
    box = git_source(project, tmp_path, 'refresh = "always";')
    shell(box, f"git init -q; git pull -q {tmp_path}/up")

    def upstream(text):
        shell(box, f"echo {text} > file; git commit -qam {text}", cwd=tmp_path / "up")

    box.up()
    upstream("3")
    assert box.sh("cat file") == "2\n"
    box.run("restart")
    assert (
        box.sh("cat file; git status -s; git log -1 --format=%s; echo work > in/file; git commit -qam work")
        == "3\n3\n"
    )
    upstream("4")
    assert "exists nowhere else" in box.run("restart", check=1).stderr
    box.run("destroy", check=1)
    box.run("pull")
    assert (box.path / "in/file").read_text() == "work\n" == box.git("show", "agentbox/default/main:in/file")
    box.run("restart")
    assert box.sh("cat file in/file; git status -s; echo > scratch") == "4\n1\n"
    box.run("push", "--force")
    assert (
        box.sh(
            "git status -s; git commit -q --allow-empty -m sent; git update-ref refs/remotes/origin/main HEAD"
        )
        == ""
    )
    box.run("destroy")


def test_git_source_names_the_submodules_that_it_leaves_empty(host, project, tmp_path):
    script = f"git clone -q up lib; cd up; {ADD_SUBMODULE} ../lib in/lib; git commit -qm s"
    host.command("sh", "-ec", UPSTREAM + script, cwd=tmp_path)
    box = git_source(project, tmp_path)
    assert "no submodules, so these are empty: in/lib." in box.run("up").stderr
    # The notice's advice, with a remote that the box can reach.
    box.run("cp", tmp_path / "lib", "box:/tmp/lib")
    update = "git -c protocol.file.allow=always -c submodule.in/lib.url=/tmp/lib submodule -q update --init"
    assert box.sh(f"{update}; cat in/lib/file; git status -s") == "2\n"
    box.run("destroy")


def test_git_source_names_a_missing_ref(host, project, tmp_path):
    host.command("sh", "-ec", UPSTREAM, cwd=tmp_path)
    assert (
        'no branch or tag "absent"'
        in git_source(project, tmp_path, 'git.ref = "absent";').run("up", check=1).stderr
    )
