"""The Python package under integrations/, against a real daemon."""
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from agentkit import example
from harness import REPOSITORY

sys.path.insert(0, str(REPOSITORY / "integrations/deepagents-py"))
from agentbox_deepagents import AgentboxError, Box  # noqa: E402


@pytest.fixture(autouse=True)
def environment(host, monkeypatch):
    """The client finds, or starts, the test's daemon as it would the user's."""
    for name in set(os.environ) - set(host.env):
        monkeypatch.delenv(name)
    for name, value in host.env.items():
        monkeypatch.setenv(name, value)


def test_a_fresh_box_fixes_the_test(host, project):
    path = example(project, "bwrap").path
    with Box.create(path) as box:
        assert box.workspace == "/home/dev/project"
        assert box.call("exec", command="./test.sh")["exitCode"] == 1
        box.call("fs.edit", path="sum.sh", old="total - ", new="total + ")
        assert "total + " in box.diff() and "total - " in (path / "sum.sh").read_text()
        assert box.pull()["modified"] == ["sum.sh"]
        assert host.command(path / "test.sh").stdout == "passed\n"
        box.upload("later", b"unsaved\n")
        assert "+unsaved" in Path(box.dispose()).read_text()
    assert box.name not in [each["name"] for each in host.rpc("list")["boxes"]]


def test_bytes_threads_and_errors(tmp_path):
    with Box.create() as box:
        files = {"/tmp/empty": b"", "/tmp/large": os.urandom(9 << 20), "/tmp/é '": b"\0\xff"}
        with ThreadPoolExecutor() as pool:
            list(pool.map(box.upload, files, files.values()))
            assert list(pool.map(box.download, files)) == list(files.values())
        with pytest.raises(AgentboxError) as caught:
            box.download("missing")
        assert caught.value.kind == "not-found"
    with pytest.raises(AgentboxError, match="No such file"):
        Box.create(tmp_path / "missing")


def test_the_backend(project):
    pytest.importorskip("deepagents", reason="the Python package deepagents is not installed")
    from agentbox_deepagents.sandbox import AgentboxSandbox

    with Box.create(example(project, "bwrap").path, discard=True) as box:
        sandbox = AgentboxSandbox(box)
        assert sandbox.execute("./test.sh").exit_code == 1
        assert (
            sandbox.execute("printf a; echo b >&2; sleep 9", timeout=1).output
            == "a\nb\n[timed out after 1 s]"
        )
        assert f"{box.workspace}/sum.sh" in [entry["path"] for entry in sandbox.ls(box.workspace).entries]
        sandbox.write("folder.sh/deep.sh", "")
        patterns = ["*.sh", "/*.sh", f"{box.workspace}/*/*.sh"]
        assert [len(sandbox.glob(pattern).matches) for pattern in patterns] == [3, 2, 1]
        assert not sandbox.write("/large_tool_results/call", "long").error
        assert sandbox.read(sandbox.grep("long", "/large_tool_results/").matches[0]["path"]).total_lines == 1
        assert sandbox.grep("total - ").matches[0]["line"] == 5
        window = sandbox.read("sum.sh", 4, 1)
        assert (window.start_line, window.next_offset) == (5, 5) and "total - " in window.file_data["content"]
        assert sandbox.read("sum.sh", 99).error and sandbox.read("sum.sh", limit=0).no_lines_requested
        assert sandbox.edit("sum.sh", "total - ", "total + ").occurrences == 1
        assert sandbox.execute("./test.sh").output == "passed\n"
        assert sandbox.write("note", "é").path == sandbox.delete("note").path == "note"
        assert sandbox.upload_files([("a.png", b"\x89PNG")])[0].error is None
        assert sandbox.read("a.png").file_data == {"content": "iVBORw==", "encoding": "base64"}
        assert [each.error for each in sandbox.download_files(["a.png", "note"])] == [None, "file_not_found"]
