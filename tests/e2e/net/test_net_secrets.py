import base64
import json
import mmap
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from netlab import FROM_ENV, Handler

API = "https://api.example.test"
BEARER = '-H "Authorization: Bearer $TOKEN"'


@pytest.fixture
def value():
    return "sk-" + secrets.token_hex(16)


def give(box, value, host="api.example.test"):
    box.run("secret", "set", "TOKEN", "--host", host, input=value + "\n")
    return box


def holds(path, text):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.find(text.encode()) >= 0


def test_the_server_gets_the_value_and_the_box_a_placeholder(box, lab, value):
    give(box, value)
    placeholder = box.sh("printf %s $TOKEN")
    assert placeholder and value not in placeholder
    box.sh(f'curl -sS {API}/$TOKEN {BEARER} -H "X-Key: $FROM_ENV" -d $TOKEN --next {API} -u me:$TOKEN')
    bearer, basic = lab.requests
    assert (bearer.headers["Authorization"], bearer.headers["X-Key"]) == (f"Bearer {value}", FROM_ENV)
    assert (bearer.path, bearer.body.decode()) == (f"/{placeholder}", placeholder)
    assert basic.headers["Authorization"] == "Basic " + base64.b64encode(f"me:{value}".encode()).decode()
    assert len(lab.connections) == 1


def test_only_the_named_host_gets_it_and_only_over_tls(sandbox, lab, value):
    box = give(sandbox('networking.allow = [ "example.test" ];'), value)
    issuer = box.sh(f"curl -sSv https://example.test {BEARER} 2>&1 | grep issuer:")
    assert "Test authority" in issuer
    box.sh(f"curl -sS http://api.example.test {BEARER}")
    box.sh(f"curl -sS --location-trusted {API}/redirect/example.test {BEARER}")
    assert [
        (request.headers["Host"], value in request.headers["Authorization"]) for request in lab.requests
    ] == [
        ("example.test", False),
        ("api.example.test", False),
        ("api.example.test", True),
        ("example.test", False),
    ]


def test_a_request_for_another_host_is_refused(sandbox, lab, value):
    box = give(sandbox('networking.allow = [ "example.test" ];'), value)
    for words in (
        f"{API} -H 'Host: example.test'",
        f"{API} --request-target https://example.test/",
        f"{API} -X TRACE",
        "-k https://example.test --connect-to ::api.example.test: -H 'Host: api.example.test'",
    ):
        result = box.run("exec", "-c", f"curl -sS {words} {BEARER}", check=False)
        assert result.returncode and "Refused api.example.test:443" in result.stderr
    assert not lab.requests


def test_the_server_is_verified(sandbox, lab, value):
    box = give(sandbox(), value, "impostor.test")
    result = box.run("exec", "-c", f"curl -sSk https://impostor.test {BEARER}", check=False)
    assert "certificate is not valid (hostname mismatch)" in result.stderr
    give(box, value).run("up", env={"SSL_CERT_FILE": "/etc/ssl/certs/ca-certificates.crt"})
    result = box.run("exec", "-c", f"curl -sSk {API} {BEARER}", check=False)
    assert "certificate is not valid" in result.stderr and not lab.requests


def test_an_echo_is_blotted_out(sandbox, value):
    box = give(sandbox(), value)
    echoed = json.loads(box.sh(f"curl -sS --compressed {API}/echo {BEARER}"))
    assert (echoed["Authorization"], echoed["Accept-Encoding"]) == ("Bearer " + "*" * len(value), "identity")
    assert json.loads(box.sh(f"curl -sS {API}/dribble {BEARER}"))["Authorization"][10:] == "*" * len(
        value[3:]
    )
    assert f"Echo: Basic bWU6{'*' * 46}" in box.sh(f"curl -sSi {API}/echo -u me:$TOKEN")


def test_the_box_cannot_ask_for_an_echo_that_would_be_missed(sandbox, lab, value):
    box = give(sandbox(), value)
    repeated = ["Access-Control-Request-Headers", "Content-Type", "User-Agent", "X-Amz-Meta-Note"]
    dropped = ["TE", "Sec-WebSocket-Extensions", "X-Forwarded-Host", "Upgrade"]
    fields = " ".join(f'-H "{name}: $TOKEN"' for name in repeated + dropped)
    placeholder = box.sh(f"curl -sS -o /dev/null {API} {fields}; printf %s $TOKEN")
    (request,) = lab.requests
    assert [request.headers[name] for name in repeated + dropped] == [placeholder] * 4 + [None] * 4
    for words, cause in (
        (f"{API}/gzip", "compressed its response"),
        (f"{API} -H 'Accept-Encoding : gzip'", "not valid HTTP/1"),
        (f"{API} -H Host:", "names no host"),
    ):
        result = box.run("exec", "-c", f"curl -sS --compressed {words} {BEARER}", check=False)
        assert result.returncode and not result.stdout and cause in result.stderr


def test_responses_stay_streamed(box, lab, value):
    give(box, value)
    with box.popen(
        "exec", "-c", f"curl -sSN {API}/events {BEARER}", stdout=subprocess.PIPE, stdin=subprocess.DEVNULL
    ) as process:
        assert process.stdout.readline() == b"first\n" and process.poll() is None
        lab.go_on.set()
        assert process.stdout.read() == b"second\n" and process.wait() == 0


def test_large_bodies_head_requests_and_upgrades(sandbox, lab, value):
    class Upgrader(Handler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
            self.wfile.write(self.rfile.read(3) + self.headers["Key"].encode())
            self.close_connection = True

    box = give(sandbox(), value)
    data = secrets.token_bytes(5 << 20)
    text = f"curl -sSI {API} -o /dev/null --next {API}/bytes/30000000 {BEARER} --data-binary @- | wc -c"
    assert box.run("exec", "-c", text, input=data, text=False).stdout == b"30000000\n"
    assert lab.requests[-1].body == data and len(lab.connections) == 1
    lab.serve(Upgrader, 8443, tls=lab.tls)
    request = r"GET / HTTP/1.1\r\nHost: api.example.test\r\nConnection: upgrade\r\n"
    request += r"Upgrade: websocket\r\nKey: $TOKEN\r\n\r\n\x81\x01x"
    answer = give(box, value, "api.example.test:8443").exec(
        "bash",
        "-c",
        f'printf "{request}" | openssl s_client -quiet api.example.test:8443',
        text=False,
        check=False,
    )
    assert answer.stdout.endswith(b"\r\n\r\n\x81\x01x" + b"*" * len(value))


@pytest.mark.skipif(not shutil.which("wget", path="/usr/bin"), reason="wget is not installed")
def test_wget_trusts_a_sandboxs_authority(lab_boxes, lab, value):
    give(lab_boxes("bwrap"), value).sh(f'wget -O- --header "Key: $TOKEN" {API}')
    assert lab.requests[0].headers["Key"] == value


def test_git_with_a_token_as_its_password(sandbox, lab, value):
    box = give(sandbox(), value)
    box.sh(
        'git -c http.extraHeader="Authorization: Basic $(printf x:$TOKEN | base64 -w0)" '
        f"ls-remote {API}/files/absent",
        check=128,
    )
    assert base64.b64decode(lab.requests[0].headers["Authorization"][6:]).decode() == f"x:{value}"


def test_the_value_is_nowhere_but_in_the_daemons_record(vm, lab, value):
    give(vm, value)
    vm.sh(
        f'curl -sSi {API}/echo {BEARER} -H "X: $FROM_ENV" >/var/tmp/seen; env >>/var/tmp/seen; sync',
        root=True,
    )
    assert value in lab.requests[-1].headers["Authorization"]
    shown = "".join(
        vm.run(*words.split()).stdout
        for words in ("status --json", "secret list --json", "net log --json", "logs")
    )
    for pid in lab.processes():
        shown += Path(f"/proc/{pid}/cmdline").read_text()
    assert value not in shown and FROM_ENV not in shown

    placeholder = vm.sh("printf %s $TOKEN")
    vm.run("snapshot", "save", "searched")
    vm.run("suspend")
    files = [path for path in lab.state.rglob("*") if path.is_file() and path.stat().st_size]
    assert any(holds(path, placeholder) for path in files if path.stat().st_size > 50 << 20)
    assert not [path for path in files if holds(path, FROM_ENV)]
    (record,) = [path for path in files if holds(path, value)]
    assert record.name == "box.json" and record.stat().st_mode & 0o077 == 0
    vm.run("snapshot", "rm", "searched")


def test_a_sandbox_cannot_find_it_in_any_process(lab_boxes, value):
    found = give(lab_boxes("bwrap"), value).sh(
        "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /run/agentbox/*.pem; true"
    )
    assert "agentbox-placeholder-FROM_ENV" in found and value not in found and FROM_ENV not in found
    assert "PRIVATE KEY" not in found


def test_values_come_from_the_callers_variable_or_a_file(sandbox, lab, value):
    (lab.home / "key").write_text(f"\ufeff{value}\r\n\r\n")
    box = sandbox(
        """secrets.A = { hosts = [ "api.example.test" ]; file = "~/key"; };
                     secrets.B = { hosts = [ "api.example.test" ]; env = "LATER"; };"""
    )
    assert "$LATER is not set on the host" in box.run("up").stderr
    text = f'curl -sS {API} -H "A: $A" -H "B: $B"'
    assert "the secret B has no value" in box.run("exec", "-c", text, check=False).stderr
    box.sh(text, env={"LATER": "later-value"})
    assert (lab.requests[-1].headers["A"], lab.requests[-1].headers["B"]) == (value, "later-value")
    assert "comes from the config" in box.run("secret", "rm", "A", check=1).stderr
    box.configure(f'secrets.A = {{ hosts = [ "a.test" ]; file = "{box.write("key", "abcdef")}"; }};')
    assert f"lies in {box.path}, which the box can read" in box.run("up").stderr
    box.configure(
        'secrets.A = { hosts = [ "a.test" ]; file = "~/key"; }; hostShares = [ { hostPath = "key"; } ];'
    )
    assert "which the box can read" in box.run("up").stderr


def test_a_file_that_a_sandbox_can_read_is_no_secret(sandbox, lab, value):
    lab.script("home", f"mount -t tmpfs -o mode=755 tmpfs /usr/src; umask 22; echo {value} >/usr/src/key")
    try:
        box = sandbox('secrets.TOKEN = { hosts = [ "api.example.test" ]; file = "/usr/src/key"; };')
        assert "system folder, which a sandbox can read" in box.run("up").stderr
        lab.script("home", "chmod 600 /usr/src/key")
        box.sh(f"! cat /usr/src/key && curl -sS {API} {BEARER}")
        assert lab.requests[0].headers["Authorization"] == f"Bearer {value}"
    finally:
        lab.script("home", "umount /usr/src")


def test_an_agents_key_takes_one_line(sandbox):
    box = sandbox("claudecode = { enable = true; apiKeyFromHost = true; };")
    box.run("up", env={"ANTHROPIC_API_KEY": "real-value"})
    (secret,) = box.json("secret", "list")["secrets"]
    assert secret["hosts"] == ["api.anthropic.com"]
    assert box.sh("printf %s $ANTHROPIC_API_KEY") == secret["placeholder"]


def test_removal_and_bad_input(sandbox, value):
    box = give(sandbox(), value)
    for name, host, given, cause in (
        ("A", "a.test", "\n", "empty"),
        ("A", "a.test", f"{value}\nX: y", "one line"),
        ("A", "a.test", "x" * 9000, "limit"),
        (f"A={value}", "a.test", "x", "name"),
        ("A", "a.test:80", value, "HTTPS only"),
        ("A", "*.test", value, "too wide"),
        ("A", "a.test:*", value, "too wide"),
        ("A", "github", value, "no presets"),
    ):
        stderr = box.run("secret", "set", name, "--host", host, input=given, check=1).stderr
        assert cause in stderr and value not in stderr
    assert box.run("secret", "list").stdout.split()[3:] == ["TOKEN", "api.example.test", "secret", "set"]
    box.up().run("secret", "rm", "TOKEN")
    result = box.run("exec", "-c", f'echo "[$TOKEN]"; curl {API}', check=False)
    assert result.stdout == "[]\n" and "not on the allow list" in result.stderr


def test_a_fork_and_a_restored_box_keep_names_trust_and_secrets(vm, lab, value):
    address = give(vm, value).sh("getent hosts api.example.test").split()[0]
    use = f"curl -sS --resolve api.example.test:443:{address} {API} {BEARER}"
    vm.run("snapshot", "save", "before")
    vm.run("fork", "twin")
    twin = vm.sibling("twin")
    try:
        twin.sh(use)
        assert twin.status()["ports"][0]["host"] not in [port["host"] for port in vm.status()["ports"]]
    finally:
        twin.destroy()
    give(vm, "newer-value").run("snapshot", "restore", "before")
    vm.sh(use)
    lab.kill_daemon()
    vm.sh(use)
    vm.run("snapshot", "rm", "before")
    assert [request.headers["Authorization"][7:] for request in lab.requests] == [
        value,
        "newer-value",
        "newer-value",
    ]


def test_a_box_that_stored_a_secret_for_every_port_still_starts(own_host, value):
    box = give(own_host.project("bwrap").up(), value, "a.test:8443")
    record = own_host.state / "boxes" / box.status()["id"] / "box.json"
    box.run("stop")
    own_host.run("daemon", "stop")
    assert "a.test:8443" in record.read_text()
    record.write_text(record.read_text().replace("a.test:8443", "a.test:*"))
    assert "placeholder" in box.sh("echo $TOKEN")
