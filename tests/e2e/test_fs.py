"""The file operations of the RPC interface, in real boxes."""
import base64
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import RpcError

numbers = itertools.count()


class Folder:
    """A new folder in a box, outside the project, and the operations on it."""

    def __init__(self, box):
        self.box, self.path = box, f"/tmp/fs-{next(numbers)}"

    def __getattr__(self, action):
        return lambda path="", **params: self.box.rpc(f"fs.{action}", path=f"{self.path}/{path}", **params)

    def put(self, files):
        for name, content in files.items():
            data = content if isinstance(content, bytes) else content.encode()
            self.write(name, content=base64.b64encode(data).decode(), encoding="base64")

    def bytes(self, name):
        return base64.b64decode(self.read(name, encoding="base64")["content"])

    def sh(self, text):
        return self.box.sh(f"mkdir -p {self.path} && cd {self.path} && {text}")

    def names(self, pattern, path="", **params):
        return [
            entry["path"][len(self.path) + 1:]
            for entry in self.glob(path, pattern=pattern, **params)["entries"]
        ]

    def found(self, pattern, path="", **params):
        matches = self.grep(path, pattern=pattern, **params)["matches"]
        return [f"{match['path'][len(self.path) + 1:]}:{match['line']}:{match['text']}" for match in matches]


@pytest.fixture
def folder(box):
    return Folder(box)


@pytest.fixture
def sandbox(shared_box):
    """For what the helper does alike on both backends."""
    return Folder(shared_box("bwrap"))


def failure(operation, *arguments, **params):
    with pytest.raises(RpcError) as caught:
        operation(*arguments, **params)
    return caught.value.kind


def test_names_and_content_stay_text(folder):
    name, content = "a b/'$(x)' \"é\"\n-*.txt", "$HOME `id` \\n 'é' 😀\r\n"
    assert folder.write(name, content=content)["size"] == len(content.encode())
    assert folder.read(name)["content"] == content
    assert folder.sh("stat -c '%a %U' a\\ b a\\ b/*") == "755 dev\n644 dev\n"
    assert folder.ls("a b")["entries"][0]["path"] == f"{folder.path}/{name}"


def test_bytes_travel_in_pieces(folder):
    data = os.urandom(3 << 20)
    folder.put({"blob": data[:1000]})
    folder.write("blob", content=base64.b64encode(data[1000:]).decode(), encoding="base64", append=True)
    assert folder.bytes("blob") == data
    piece = folder.read("blob", encoding="base64", offset=5, maxBytes=10)
    assert (base64.b64decode(piece["content"]), piece["nextOffset"], piece["size"]) == (
        data[5:15],
        15,
        len(data),
    )


def test_host_edits_arrive_first_and_nothing_goes_back(box):
    box.write("sub/from-host", "new\n")
    assert box.rpc("fs.read", project=str(box.path / "sub"), path="from-host")["content"] == "new\n"
    box.rpc("fs.write", path="sub/from-box", content="x")
    assert box.sh("cat sub/from-box && rm sub/from-box") == "x"
    assert not (box.path / "sub/from-box").exists()
    (box.path / "sub/from-host").unlink()
    assert failure(box.rpc, "fs.read", path="sub/from-host") == "not-found"


def test_operations_have_the_users_rights_in_the_box_alone(folder):
    assert failure(folder.box.rpc, "fs.write", path="/etc/passwd", content="") == "denied"
    assert failure(folder.box.rpc, "fs.read", path=str(folder.box.host.home / ".gitconfig")) == "not-found"
    assert folder.box.rpc("fs.ls", path="~")["path"] == "/home/dev"


def test_edits_at_once_all_count(folder):
    folder.put({"list": "".join(f"old {n};\n" for n in range(16))})
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda n: folder.edit("list", old=f"old {n};", new=f"newer {n};"), range(16)))
    assert folder.read("list")["content"] == "".join(f"newer {n};\n" for n in range(16))


def test_reading_by_lines(sandbox):
    sandbox.put(
        {
            "five": "1\n22\n333\n4444\n55555",
            "empty": "",
            "latin": b"caf\xe9\n",
            "big": "".join(f"{n}\n" for n in range(50000)),
        }
    )

    def window(name, **params):
        result = sandbox.read(name, **params)
        return (
            result["content"],
            result["lines"],
            result.get("nextOffset"),
            result["totalLines"],
            result["truncated"],
        )

    assert window("five", offset=1, limit=2) == ("22\n333\n", 2, 3, 5, False)
    assert window("five", offset=4) == ("55555", 1, None, 5, False)
    assert window("five", offset=9) == ("", 0, None, 5, False)
    assert window("five", maxBytes=7) == ("1\n22\n", 2, 2, 5, False)
    assert window("five", offset=3, maxBytes=2) == ("44", 1, 4, 5, True)
    assert window("empty") == ("", 0, None, 0, False)
    assert window("latin")[0] == "caf\ufffd\n"
    assert window("big", offset=12000, limit=2000)[:4] == (
        "".join(f"{n}\n" for n in range(12000, 14000)),
        2000,
        14000,
        50000,
    )


def test_failures_name_their_kind(sandbox):
    sandbox.put({"file": "twice twice", "binary": b"a\0b"})
    sandbox.sh("mkfifo fifo")
    assert failure(sandbox.read, "missing") == failure(sandbox.grep, "missing", pattern="x") == "not-found"
    assert failure(sandbox.read) == failure(sandbox.write, "new/", content="") == "is-folder"
    assert failure(sandbox.ls, "file") == failure(sandbox.write, "file/x", content="") == "not-folder"
    assert failure(sandbox.read, "binary") == failure(sandbox.grep, "binary", pattern="a") == "binary"
    sandbox.put({"mixed": "a\r\nb\n"})
    with pytest.raises(RpcError, match="carriage return"):
        sandbox.edit("mixed", old="a\nb", new="")
    assert failure(sandbox.read, "fifo") == failure(sandbox.read, "file", offset=-1) == "usage"
    assert failure(sandbox.write, "file", content="!", encoding="base64") == "usage"
    assert failure(sandbox.write, "file", content="x" * (17 << 20)) == "limit"
    assert failure(sandbox.edit, "file", old="thrice", new="") == "no-match"
    assert failure(sandbox.edit, "file", old="twice", new="") == "ambiguous"
    assert failure(sandbox.edit, "file", old="", new="x") == "usage"
    assert failure(sandbox.grep, pattern="(", regex=True) == failure(sandbox.glob, pattern="../*") == "usage"
    assert failure(sandbox.glob, pattern="{a,b}" * 40) == "limit"
    assert failure(sandbox.glob, pattern="{,}" * 40) == "usage"
    assert sandbox.bytes("file") == b"twice twice"


def test_an_edit_changes_nothing_else(sandbox):
    sandbox.put({"windows": b"\xef\xbb\xbfone\r\ntwo\r\ncaf\xe9\r\n", "script": "a a a"})
    sandbox.edit("windows", old="one\ntwo", new="1\n2\n3")
    assert sandbox.bytes("windows") == b"\xef\xbb\xbf1\r\n2\r\n3\r\ncaf\xe9\r\n"
    sandbox.sh("chmod 750 script && ln -s script link && ln script twin")
    assert sandbox.edit("link", old="a ", new="", all=True)["replacements"] == 2
    assert sandbox.sh("stat -c %a script && readlink link && cat twin") == "750\nscript\na"


def test_ls_and_glob(sandbox):
    sandbox.put(
        dict.fromkeys(["a.c", "b.h", ".hidden.c", "src/c.c", "src/deep/d.c", ".git/e.c", "{x}"], "12345")
    )
    sandbox.sh("ln -s . loop && ln -s nowhere broken")
    listed = {entry["path"].split("/")[-1]: entry for entry in sandbox.ls()["entries"]}
    assert [listed[name]["type"] for name in ("a.c", "src", "loop", "broken")] == [
        "file",
        "folder",
        "folder",
        "other",
    ]
    assert listed["a.c"]["size"] == 5
    assert sandbox.names("*.c") == [".hidden.c", "a.c"]
    assert sandbox.names("**/*.c") == [".hidden.c", "a.c", "src/c.c", "src/deep/d.c"]
    assert sandbox.names("./{src/*,?}.{c,h}") == ["a.c", "b.h", "src/c.c"]
    assert sandbox.names("{x}") == ["{x}"]
    assert sandbox.names(f"{sandbox.path}/src/**") == ["src/c.c", "src/deep", "src/deep/d.c"]
    assert len(sandbox.box.rpc("fs.glob", pattern=f"{sandbox.path}/*.h")["entries"]) == 1
    assert (
        sandbox.glob(pattern="*.c", limit=1)["truncated"]
        and not sandbox.glob(pattern="*.c", limit=2)["truncated"]
    )


def test_ignored_files_are_skipped_on_request(sandbox):
    sandbox.put(
        {
            ".git/HEAD": "",
            ".gitignore": "build/\r\n*.log\r\n",
            "src/.gitignore": "!kept.log\n",
            **dict.fromkeys(["build/a", "src/b.log", "src/kept.log", "src/c"], "hit"),
        }
    )
    assert len(sandbox.found("hit")) == 4
    for start in ("", "src"):
        assert sandbox.found("hit", start, skipIgnored=True) == ["src/c:1:hit", "src/kept.log:1:hit"]


def test_grep_reports_lines(sandbox):
    sandbox.put(
        {
            "a.py": "x = 1\nneedle needle\n\nlast needle",
            "sub/b.txt": b"\xef\xbb\xbfNeedle\r\n",
            "binary": b"needle\0",
            "long": "x" * 300000 + "pin" + "y" * 1000 + "\n" + "z\n" * 100000 + "pin\n",
        }
    )
    assert sandbox.found("needle") == ["a.py:2:needle needle", "a.py:4:last needle"]
    assert sandbox.found("^needle$", regex=True, ignoreCase=True) == ["sub/b.txt:1:Needle"]
    assert (
        sandbox.found("eedle", glob="*.txt") == sandbox.found("eedle", "sub/b.txt") == ["sub/b.txt:1:Needle"]
    )
    assert sandbox.found("needle", filesOnly=True) == ["a.py:2:needle needle"]
    assert sandbox.found("n.edle") == []
    assert sandbox.found("pin") == [f"long:1:[...]{'x' * 100}pin{'y' * 397}[...]", "long:100002:pin"]
    assert sandbox.grep(pattern="z", limit=3)["truncated"]


def test_regular_expressions_agree_with_grep(sandbox):
    lines = [
        "",
        "ac",
        "abc",
        "abbc",
        "a.c",
        "foo(bar)",
        "foo_1 = 22",
        "x|y",
        "colour color",
        "[z]",
        "a\\b",
        "ab{2}",
    ]
    sandbox.put({"text": "\n".join(lines) + "\n"})
    patterns = [
        "ab*c",
        "ab?c",
        "ab{0,1}c",
        "ab+c",
        "a\\.c",
        "foo\\(",
        "(foo|a)b",
        "colou?r$",
        "zzz|abc",
        "x[|]y",
        "^$",
        "(abc)?a",
        "[]z]",
        "[[:digit:]]+ =",
        "\\bcolor\\b",
        "\\w+_1",
        "a[\\]b",
        "ab\\{2",
        "[^a-c]b",
    ]
    for pattern, as_posix in [*zip(patterns, patterns), ("_\\d = [\\d]+", "_[0-9] = [0-9]+")]:
        expected = sandbox.box.exec("grep", "-nE", as_posix, f"{sandbox.path}/text").stdout.splitlines()
        assert sandbox.found(pattern, regex=True) == [f"text:{line}" for line in expected], pattern
