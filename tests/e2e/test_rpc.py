"""The socket, without the CLI; and the CLI's own manners."""
import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys

import pytest
from harness import REPOSITORY, Host


def converse(host, data):
    with host.connect() as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return [json.loads(line) for line in connection.makefile("rb")]


def request(method, params=None, number=1):
    return json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}).encode() + b"\n"


@pytest.mark.parametrize(
    "line, code, cause",
    [
        (b"{nonsense\n", -32700, "invalid JSON"),
        (b"[" * 10000 + b"\n", -32700, "nesting"),
        (b"[]\n", -32600, "one object"),
        (b'{"id": 1, "method": "list"}\n', -32600, "2.0"),
        (request("nope"), -32601, "nope"),
        (request("status"), -32602, "project"),
        (request("status", {"project": 1}), -32602, "string"),
        (request("status", {"project": "/", "bxo": "a"}), -32602, "bxo"),
        (request("exec", {"project": "/", "argv": ["a\0b"]}), -32602, "NUL"),
        (request("status", {"project": "relative"}), -32000, "absolute"),
        (request("status", {"project": "/proc"}), -32000, "agentbox init"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_cause_and_the_connection_goes_on(host, line, code, cause):
    replies = {reply["id"]: reply for reply in converse(host, line + request("daemon.info", number="next"))}
    assert "pid" in replies.pop("next")["result"]
    (reply,) = replies.values()
    assert reply["error"]["code"] == code and cause in reply["error"]["message"]


def test_lines_as_people_type_them(host):
    line = request("daemon.info").strip()
    assert len(converse(host, b"\xef\xbb\xbf" + line + b"\r\n\r\n \n" + line)) == 2


def test_an_endless_line_is_refused(host):
    with host.connect() as connection:
        with pytest.raises(OSError):
            for _ in range(100):
                connection.sendall(b"x" * (1 << 20))
        assert "32 MiB" in connection.makefile().readline()


def test_requests_overlap_and_can_be_cancelled(vm):
    with vm.host.connect() as connection, connection.makefile() as lines:
        connection.sendall(
            request("exec", {"project": str(vm.path), "argv": ["sleep", "600"]}, "slow")
            + request("exec", {"project": str(vm.path), "argv": ["true"]}, "quick")
        )
        assert json.loads(lines.readline())["id"] == "quick"
        connection.sendall(b'{"jsonrpc": "2.0", "method": "cancel", "params": {"id": "slow"}}\n')
        assert json.loads(lines.readline())["error"]["data"]["kind"] == "cancelled"


def test_descriptors_stay_with_their_request(shared_box):
    box = shared_box("bwrap")
    ours, theirs = socket.socketpair()
    first, second = (request("exec", {"project": str(box.path), "argv": ["echo", n]}, n) for n in "12")
    with box.host.connect() as connection, connection.makefile() as lines, ours:
        pid = box.host.daemon_pid()
        # Stopped, so that one read takes both.
        os.kill(pid, signal.SIGSTOP)
        connection.sendall(first)
        socket.send_fds(connection, [second], [theirs.fileno()] * 3)
        os.kill(pid, signal.SIGCONT)
        theirs.close()
        assert ours.recv(10) == b"2\n"
        answer = next(each for each in map(json.loads, lines) if each.get("id") == "1")
        assert answer["result"]["stdout"] == "1\n"


def test_the_example_in_the_manual(vm):
    example = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/rpc.md").read_text(), re.S)[1]
    assert vm.host.command(sys.executable, "-c", example, cwd=vm.path).stdout.startswith("Linux ")


def test_ten_clients_start_one_daemon(own_host):
    clients = [
        own_host.popen([own_host.program, "daemon", "status", "--json"], stdout=subprocess.PIPE)
        for _ in range(10)
    ]
    assert len({json.loads(client.communicate()[0])["pid"] for client in clients}) == 1
    assert len(own_host.processes()) == 1
    assert stat.S_IMODE(own_host.socket.parent.stat().st_mode) == 0o700
    second = own_host.command(own_host.bin / "agentboxd", check=1)
    assert "another agentboxd" in second.stderr


def test_a_folder_that_others_can_enter_is_refused(own_host):
    own_host.socket.parent.mkdir(mode=0o755)
    assert "0700" in own_host.run("list", check=1).stderr
    own_host.socket.parent.chmod(0o700)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")
def test_another_user_is_turned_away(own_host):
    own_host.run("list")
    own_host.socket.chmod(0o777)
    path = os.open(own_host.socket, os.O_PATH)
    script = (
        f"import os, socket; s = socket.socket(socket.AF_UNIX); os.seteuid(65534); "
        f"s.connect('/proc/self/fd/{path}'); print(s.recv(1000))"
    )
    done = subprocess.run([sys.executable, "-c", script], pass_fds=[path], capture_output=True, text=True)
    os.close(path)
    assert "only the user who started it" in done.stdout, done.stderr


def test_long_socket_paths():
    with Host() as host:
        host.env["AGENTBOX_SOCKET"] = str(host.root / ("long" * 50) / "daemon.sock")
        assert host.json("list") == {"boxes": []}


def test_every_command_has_help_with_an_example(host):
    overview = host.run("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    names = [re.split(r"\s{2,}", line.strip())[0] for line in overview.splitlines()]
    assert {"up", "exec", "snapshot save", "daemon stop"} <= set(names) and len(set(names)) == len(names)
    for name in names:
        assert re.search(r"Example:\n.*agentbox", host.run(*name.split(), "--help").stdout, re.S), name
    assert re.fullmatch(r"agentbox \d+\.\d+\.\d+\n", host.run("--version").stdout)


@pytest.mark.parametrize(
    "words", [[], ["nonsense"], ["list", "extra"], ["list", "--nonsense"], ["snapshot"], ["fork"]]
)
def test_bad_usage_exits_with_two(host, words):
    host.run(*words, check=2)
