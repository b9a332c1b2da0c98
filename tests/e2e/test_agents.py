"""The MCP server and the Deep Agents backend, driven by the real libraries from integrations/."""
import pytest
from agentkit import PACKAGE, Mcp, example, node_problem
from harness import wait_until

VERSION = "io.modelcontextprotocol/protocolVersion"


@pytest.mark.parametrize("suite", ["mcp", "deepagents"])
def test_with_the_real_client(host, project, backend, suite):
    if problem := node_problem():
        pytest.skip(problem)
    box = example(project, backend)
    if suite == "mcp":
        box.up()
    result = host.command(
        "node",
        "--test-reporter=spec",
        PACKAGE / f"test/{suite}.test.js",
        check=False,
        timeout=300,
        env={"PROJECT": str(box.path), "BACKEND": backend, "LANGSMITH_TRACING": "false"},
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "the host is unchanged until pull" in result.stdout


def test_mcp_answers_bad_messages_and_goes_on(shared_box):
    with Mcp(shared_box("bwrap")) as mcp:
        for line, code in [
            (b"{nonsense", -32700),
            (b"[]", -32600),
            (b'{"id":1}', -32600),
            (b"x" * (33 << 20), -32600),
        ]:
            mcp.send(line)
            assert mcp.receive()["error"]["code"] == code
        mcp.request("resources/list")
        assert mcp.receive()["error"]["code"] == -32601
        mcp.request("tools/call", name="exec", arguments=[])
        assert mcp.receive()["error"]["code"] == -32602
        mcp.request("tools/list", _meta={VERSION: "2026-07-28"})
        assert mcp.receive()["error"]["code"] == -32602
        mcp.request("tools/list", _meta={VERSION: "1900-01-01"})
        assert "2026-07-28" in mcp.receive()["error"]["data"]["supported"]
        for asked, agreed in [("2024-11-05", "2024-11-05"), ("1900-01-01", "2025-11-25")]:
            mcp.request("initialize", protocolVersion=asked)
            assert mcp.receive()["result"]["protocolVersion"] == agreed
        mcp.send(b'\r\n{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":9}}\r')
        mcp.send(b'\xef\xbb\xbf{"jsonrpc":"2.0","id":0,"method":"ping"}\r')
        assert mcp.receive() == {"jsonrpc": "2.0", "id": 0, "result": {}}
        assert mcp.call("exec", command="echo ok", cwd=None) == "ok\n[exit status 0]"


def test_mcp_leaving_ends_its_commands(shared_box):
    box = shared_box("bwrap")
    with Mcp(box) as mcp:
        mcp.request("tools/call", name="exec", arguments={"command": "echo $$ > /tmp/left; exec sleep 600"})
        wait_until(lambda: box.sh("cat /tmp/left; true"))
    box.sh("while kill -0 $(cat /tmp/left); do sleep 0.1; done", timeout=30)


@pytest.mark.parametrize(
    "tool, arguments, answer", [("snapshot", {"name": "a"}, "Saved"), ("jobs", {}, "no jobs")]
)
def test_any_mcp_tool_may_come_first(project, tool, arguments, answer):
    with Mcp(project("bwrap")) as mcp:
        assert answer in mcp.call(tool, **arguments)
        mcp.call("write", path=".agentbox/flake.nix", content="")
        assert mcp.call("diff").endswith("on the host: .agentbox/flake.nix]\n")
        assert "cannot exclude" in mcp.call("grep", pattern="a", glob="!*.nix")


def test_mcp_approves_nothing_reports_a_build_and_outlives_the_daemon(own_host):
    box = own_host.project("bwrap", allow=False)
    with Mcp(box) as mcp:
        assert "agentbox allow" in mcp.call("exec", command="true")
        box.run("allow")
        mcp.request("tools/call", name="exec", arguments={"command": "true"}, _meta={"progressToken": 7})
        reports = []
        while "result" not in (message := mcp.receive()):
            reports.append(message["params"])
        assert [(report["progressToken"], report["progress"]) for report in reports] == [
            (7, n + 1) for n in range(len(reports))
        ]
        assert any("Building" in report["message"] for report in reports)
        mcp.call("write", path="note", content="kept")
        own_host.kill_daemon()
        assert mcp.call("read", path="note") == "1\tkept\n"
