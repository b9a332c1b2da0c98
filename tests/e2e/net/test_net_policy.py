import base64
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import wait_until
from netlab import HOME, LINK_LOCAL, PRIVATE, PUBLIC, Handler, relay

HELLO = "hello from example.test\n"


def curl(box, *words, check=True, **options):
    return box.exec("curl", "-sS", "-m", "30", *words, check=check, **options)


def refused(box, *words):
    result = curl(box, *words, check=False)
    assert result.returncode not in (0, 28) and not result.stdout and "Refused" in result.stderr, result
    return result.stderr


def talk(box, host, port, data):
    """What a server answers to raw bytes, given as printf's format."""
    return box.exec(
        "bash", "-c", f'exec 3<>/dev/tcp/{host}/{port}; printf "$0" >&3; cat <&3', data, check=False
    )


def test_allowed_hosts_work_without_a_proxy_setting(box):
    assert (
        box.sh("env | grep -i _proxy; curl -sS http://example.test https://EXAMPLE.test./")
        == HELLO + "hello from EXAMPLE.test.\n"
    )
    text = "exec 3<>/dev/tcp/chat.test/7000; read a <&3; echo ping >&3; read b <&3; echo $a $b"
    assert box.exec("bash", "-c", text).stdout == "welcome ping\n"


def test_n1_no_lookup_leaves_the_host(box, lab):
    assert box.sh("getent hosts secret-data.denied.test").startswith("198.19.")
    refused(box, "https://secret-data.denied.test")
    curl(box, "http://n1.wild.test" if box.backend == "vm" else "http://n1b.wild.test")
    assert lab.lookups and not [name for name in lab.lookups if "denied" in name]


def test_n3_similar_names_and_other_ports_are_refused(box, lab):
    for url in (
        "http://evilexample.test",
        "https://a.example.test",
        "http://example.test.evil.test",
        "http://wild.test",
        "http://example.test:8080",
    ):
        refused(box, url)
    assert not lab.connections


def test_n3_another_name_inside_an_allowed_connection_is_refused(box, lab):
    assert "TLS greeting names another host (other.test)" in refused(
        box, "https://other.test", "--connect-to", "::example.test:"
    )
    assert "(other.test)" in refused(box, "http://example.test", "-H", "Host: other.test")
    assert "(other.test)" in refused(box, "http://a.wild.test:8080", "--request-target", "http://other.test/")
    assert not lab.requests


def test_every_request_of_a_connection_is_checked(lab_boxes, lab):
    box = lab_boxes("bwrap")
    result = curl(
        box, "http://example.test", "--next", "http://example.test", "-H", "Host: other.test", check=False
    )
    assert result.stdout == HELLO and result.returncode
    for opening in (
        r"\r\nGET / HTTP/1.1",
        "FETCH / HTTP/1.1",
        r"GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\nGET / HTTP/1.1",
    ):
        assert (
            "other.test"
            not in talk(box, "example.test", 80, opening + r"\r\nHost: other.test\r\n\r\n").stdout
        )
    assert not [request for request in lab.requests if request.headers["Host"] == "other.test"]


def test_a_greeting_in_small_records_is_still_read(lab_boxes, lab):
    script = """
import socket, ssl, sys
out = ssl.MemoryBIO()
try: ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname=sys.argv[1]).do_handshake()
except ssl.SSLWantReadError: hello = out.read()[5:]
server = socket.create_connection(("example.test", 443))
parts = [hello[i:i + 9] for i in range(0, len(hello), 9)]
server.sendall(b"".join(b"\\x16\\3\\1\\0" + bytes([len(part)]) + part for part in parts))
print(server.recv(1))"""
    box = lab_boxes("bwrap")
    assert box.exec("python3", "-c", script, "example.test").stdout == "b'\\x16'\n"
    assert "names another host" in box.exec("python3", "-c", script, "other.test", check=1).stderr


def test_bodies_arrive_unchanged(box, lab):
    data = bytes(range(256)) * 8192
    for framing in ([], ["-H", "Transfer-Encoding: chunked"]):
        curl(box, "http://example.test", "--data-binary", "@-", *framing, input=data, text=False)
        assert lab.requests[-1].body == data
    assert box.sh("curl -sS http://example.test/bytes/5000000 | wc -c") == "5000000\n"


def test_guest_root_reaches_nothing_unlisted(vm, lab):
    assert vm.sh("ls /sys/class/net") == "lo\n"
    attempts = f"""
        for address in {PUBLIC} {PRIVATE} {HOME}; do curl -sS -m 5 http://$address/ && exit 9; done
        bash -c 'echo x >/dev/udp/{PUBLIC}/53' && exit 9
        curl -sS -m 5 --resolve example.test:80:{PUBLIC} http://example.test/ && exit 9
        exit 1"""
    notices = vm.run("exec", "--root", "-c", attempts, check=1).stderr
    assert f"Refused {PUBLIC}:80" in notices and "Operation not permitted" in notices
    # Without the helper's rules there is no way out at all; a new helper puts them back.
    vm.sh(f"nft flush ruleset; ! curl -s -m 5 http://{PUBLIC}/", root=True)
    assert not lab.connections and not lab.lookups
    address = vm.sh("getent hosts example.test").split()[0]
    vm.run("exec", "--root", "-c", "systemctl kill --kill-whom=main -s KILL agentbox-guest", check=False)
    assert curl(vm, "--resolve", f"example.test:80:{address}", "http://example.test").stdout == HELLO


def test_containers_go_through_the_same_policy(vm):
    """The network is the one that Docker makes: a bridge, a veth pair and forwarding."""
    script = """
        ip netns add box; ip link add bridge0 type bridge
        ip link add outer type veth peer name eth0 netns box
        ip link set outer master bridge0 up; ip address add 172.17.0.1/16 dev bridge0; ip link set bridge0 up
        printf '%s\\n' 'address add 172.17.0.2/16 dev eth0' 'link set eth0 up' \
            'route add default via 172.17.0.1' | ip -n box -batch -
        ip netns exec box curl -sS http://example.test http://denied.test; status=$?
        curl -sS http://172.17.0.2; ip link del bridge0; ip netns del box; exit $status"""
    result = vm.run("exec", "--root", "-c", script, check=False)
    assert result.stdout == HELLO and "Refused denied.test:80" in result.stderr
    assert "Refused 172.17" not in result.stderr


@pytest.mark.slow
def test_docker_containers_go_through_the_same_policy(project, lab):
    config = 'docker.enable = true; packages.npm = [ "cowsay@1.6.0" ];'  # the image of test_debian.py
    project(config=config).up().destroy()
    box = lab.project("vm", config + 'networking = { allow = [ "example.test" ]; hostPorts = [ 9000 ]; };')
    try:
        box.sh("tar -ch /usr/bin/curl $(ldd /usr/bin/curl | grep -o '/[^ ]*') | docker import - curl")
        box.sh("docker network create own")
        urls = [
            "http://example.test",
            "http://host.docker.internal:9000",
            "http://denied.test",
            f"http://{PUBLIC}",
        ]
        for network in ("bridge", "own", "host"):
            result = box.exec(
                "docker", "run", "--rm", "--net", network, "curl", "curl", "-sS", *urls, check=False
            )
            assert result.stdout == HELLO + "hello from host.docker.internal:9000\n", result
            assert "Refused denied.test:80" in result.stderr and f"Refused {PUBLIC}:80" in result.stderr
    finally:
        box.destroy()


def test_a_refusal_gives_the_line_that_opens_the_way(box):
    url = f"http://{box.backend}.test:8080"
    line = re.search(r"agentbox (net allow .*)", refused(box, url))[1]
    assert line == f"net allow {box.backend}.test:8080"
    assert box.rpc("exec", argv=["curl", url])["refused"][0]["allow"] == f"{box.backend}.test:8080"
    assert "Refused" not in box.exec("sh", "-c", f"curl -s {url}; true").stderr
    assert "Refused" not in box.exec("false", check=1).stderr
    box.run(*line.split())
    assert curl(box, url).stdout.startswith("hello")


def test_a_failure_on_the_host_is_explained(lab_boxes):
    stderr = curl(lab_boxes("bwrap"), "http://unknown.wild.test", check=False).stderr
    assert "Could not reach unknown.wild.test:80: the host cannot look the name up" in stderr


def test_rules_act_at_once_and_persist(sandbox, lab):
    box = sandbox('networking.allow = [ "*.wild.test" ];')
    box.run("net", "allow", "HTTPS://Example.Test./a/path", "chat.test:*")
    chat = ["exec", "--", "bash", "-c", "cat </dev/tcp/chat.test/7000"]
    with box.popen(
        *chat, stdout=subprocess.PIPE, stderr=subprocess.PIPE, stdin=subprocess.DEVNULL
    ) as process:
        assert process.stdout.readline() == b"welcome\n"
        assert box.json("net", "log")["connections"][-1]["open"]
        box.run("net", "deny", "chat.test", "bad.wild.test")
        assert process.wait(30) == 1 and b"reset" in process.stderr.read()
    box.run("stop")
    lab.run("daemon", "stop")
    assert curl(box, "http://example.test", "http://good.wild.test").stdout.count("hello") == 2
    assert "net deny" in refused(box, "http://bad.wild.test")
    box.run("net", "allow", "bad.wild.test")
    curl(box, "http://bad.wild.test")
    assert box.json("net", "list")["rules"] == [
        {"allow": "example.test"},
        {"allow": "chat.test:*"},
        {"deny": "chat.test"},
        {"allow": "bad.wild.test"},
    ]


def test_log_counts_bytes(sandbox):
    box = sandbox('networking.allow = [ "example.test" ];')
    curl(box, "http://example.test/bytes/100000", "-o", "/dev/null", "-d", "x" * 5000)
    refused(box, "http://denied.test")
    allowed, denied = sorted(box.json("net", "log")["connections"], key=lambda entry: entry["outcome"])
    assert (
        5000 < allowed["sent"] < 5500
        and 100000 < allowed["received"] < 100500
        and allowed["address"] == PUBLIC
    )
    assert (denied["outcome"], denied["host"], denied["port"]) == ("refused", "denied.test", 80)
    assert re.fullmatch(r"TIME.*\n.*refused +denied.test:80 .*\n", box.run("net", "log", "--refused").stdout)


def test_private_and_host_addresses(sandbox, lab):
    lab.serve(Handler, 9001, side="home")
    box = sandbox('networking.mode = "open";')
    assert curl(box, "http://any.test:8080", f"http://{PUBLIC}").stdout.count("hello") == 2
    lab.forget()
    for host in ("private.test", PRIVATE):
        assert f"net allow {host}" in refused(box, f"http://{host}")
    box.run(
        "net", "allow", "*.test:*", "0.0.0.0/0:*", "loopback.test:9001", "home.test:9001", "linklocal.test"
    )
    for url in ("private.test", PRIVATE, "linklocal.test", LINK_LOCAL):
        refused(box, f"http://{url}")
    for host in ("loopback.test", "home.test", HOME, "host.agentbox.internal"):
        assert "add 9001 to networking.hostPorts" in refused(box, f"http://{host}:9001")
    assert not lab.connections
    box.run("net", "allow", "private.test", "10.9.0.0/24:8080")
    assert curl(box, "http://private.test", f"http://{PRIVATE}:8080").stdout.count("hello") == 2
    box.run("net", "deny", PUBLIC)
    assert f"its address {PUBLIC} is closed" in refused(box, "http://any.test")


def test_a_name_that_turns_to_the_host_is_refused(sandbox, lab):
    box = sandbox('networking.allow = [ "rebound.test:8080" ];')
    lab.serve(Handler, 8080, side="home")
    curl(box, "http://rebound.test:8080")
    lab.addresses["rebound"] = "127.0.0.1"
    wait_until(lambda: "the host itself" in curl(box, "http://rebound.test:8080", check=False).stderr)
    assert set(lab.connections) == {(PUBLIC, 8080)}


def test_other_spellings_of_the_host_are_refused(sandbox, lab):
    box = sandbox('networking.mode = "open";')
    # The C library and curl would read these as addresses themselves, so the name server is asked by hand.
    script = """
import socket, sys
for name in sys.argv[1:]:
    server = socket.socket(type=socket.SOCK_DGRAM)
    labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
    server.sendto(b"id\\1\\0\\0\\1" + bytes(6) + labels + b"\\0\\0\\1\\0\\1", ("198.18.0.1", 53))
    try:
        connection = socket.create_connection((socket.inet_ntoa(server.recv(512)[-4:]), 9000))
        connection.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        print(connection.recv(99))
    except ConnectionError:
        print("reset")"""
    names = [
        "127.0.0.1",
        "127.1",
        "0x7f000001",
        "0x0",
        "::ffff:127.0.0.1",
        f"::ffff:{HOME}",
        "::1",
        "\x1b[2J",
    ]
    assert box.exec("python3", "-c", script, *names).stdout == "reset\n" * len(names)
    assert not lab.connections
    log = box.run("net", "log").stdout
    assert "[::1]:9000" in log and "0x7f000001:9000" in log and "\x1b" not in log


def test_host_ports(box):
    hosts = ["localhost", "127.0.0.1", "host.agentbox.internal"]
    hosts += ["[::1]"] if box.sh("cat /proc/net/if_inet6", check=False) else []
    assert curl(box, *(f"http://{host}:9000" for host in hosts)).stdout.count("hello") == len(hosts)


def test_a_host_port_can_be_denied_and_allowed_again(sandbox):
    box = sandbox("networking.hostPorts = [ 9000 ];")
    box.run("net", "deny", "localhost")
    line = re.search(r"agentbox (net allow .*)", refused(box, "http://host.agentbox.internal:9000"))[1]
    box.run(*line.split())
    assert curl(box, "http://localhost:9000").stdout.startswith("hello")


def test_run_refuses_an_entry_that_opens_nothing(lab):
    assert "the host itself" in lab.run("run", "--allow", "localhost:9000", "--", "true", check=125).stderr


def test_mode_none(sandbox, lab):
    box = sandbox('networking = { mode = "none"; allow = [ "example.test" ]; hostPorts = [ 9000 ]; };')
    for url in ("http://example.test", "http://localhost:9000"):
        assert "net allow" not in refused(box, url)
    assert '"none"' in box.run("net", "allow", "example.test", check=1).stderr
    assert not lab.connections


def test_bad_entries_are_refused_whole(sandbox):
    box = sandbox()
    for entry, cause in (
        ("nmp", "no preset"),
        ("*", "networking.mode"),
        ("a.test:0", "a port is"),
        ("a b.test", "not a destination"),
        ("localhost:80", "hostPorts"),
        ("[::1]:80", "hostPorts"),
        (LINK_LOCAL, "link-local"),
    ):
        assert cause in box.run("net", "allow", "good.test", entry, check=1).stderr
    assert box.json("net", "list")["rules"] == []
    box.configure('networking.allow = [ "nmp" ];')
    assert 'networking.allow: "nmp" is no preset' in box.run("up", check=1).stderr


def test_presets_learn_the_users_mirrors_and_not_the_projects(sandbox, lab):
    settings = {
        ".npmrc": "\ufeff; old\r\nregistry=http://old.test\r\n\r\n"
        "registry = http://me:hunter2@npm.test/files/\r\n"
        "@a:registry=http://scope.test\r\n",
        ".config/pip/pip.conf": "[global]\nIndex_URL:\u00a0http://pip.test/simple\n"
        "extra-index-url =\n  http://pip2.test\n"
        "# index-url = http://commented.test\nproxy = http://unrelated.test\n",
        ".cargo/config.toml": '[source.mirror]\nregistry = "sparse+http://cargo.test:8080/index/"\n',
        ".gemrc": "---\n:sources:\n- http://gem.test/\n",
    }
    for name, text in settings.items():
        (lab.home / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.home / name).write_text(text)
    try:
        box = sandbox(
            'networking.allow = [ "npm" "pypi" "crates" "rubygems" "go" ];',
            files={"sub/.npmrc": "registry=http://project.test\n", "package.json": "{}"},
        )
        box.run("up", env={"GOPROXY": "http://go.test,direct", "npm_config_registry": "http://project.test"})
        hosts = ["npm.test", "scope.test", "pip.test", "pip2.test", "cargo.test:8080", "gem.test", "go.test"]
        assert curl(box, *hosts).stdout.count("hello") == len(hosts)
        for host in ("project.test", "commented.test", "unrelated.test"):
            refused(box, host)
        assert (
            box.sh("echo $PIP_INDEX_URL $PIP_TRUSTED_HOST; grep ^reg $NPM_CONFIG_GLOBALCONFIG")
            == "http://pip.test/simple pip.test\nregistry=http://old.test\nregistry=http://npm.test/files/\n"
        )
        if shutil.which("npm", path="/usr/bin:/usr/local/bin"):
            publish(lab.root / "files")
            assert box.sh("npm install --silent --no-audit tiny && node -p 'require(\"tiny\")'") == "42\n"
    finally:
        for name in settings:
            (lab.home / name).unlink()


def publish(folder):
    (folder / "package").mkdir(parents=True)
    about = {"name": "tiny", "version": "1.0.0"}
    (folder / "package/package.json").write_text(json.dumps(about))
    (folder / "package/index.js").write_text("module.exports = 42")
    with tarfile.open(folder / "tiny.tgz", "w:gz") as archive:
        archive.add(folder / "package", "package")
    versions = {"1.0.0": about | {"dist": {"tarball": "http://npm.test/files/tiny.tgz"}}}
    (folder / "tiny").write_text(
        json.dumps({"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": versions})
    )


def test_the_hosts_proxy_is_used(sandbox, lab):
    seen = []

    class Proxy(Handler):
        def do_CONNECT(self):
            seen.append((self.path, self.headers["Proxy-Authorization"]))
            if "blocked" in self.path:
                return self.reply(b"", 403)
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with lab.dial(int(self.path.split(":")[1]), PUBLIC) as server:
                relay(self.connection, server)

        def do_GET(self):
            seen.append((self.path, self.headers["Proxy-Authorization"]))
            self.reply(b"proxied\n")

    lab.serve(Proxy, 3128, side="home")
    box = sandbox('networking.allow = [ "example.test" "*.wild.test" "unknown.test:7000" ];')
    proxy = "http://me:p%40ss@127.0.0.1:3128"
    box.run("up", env={"HTTPS_PROXY": proxy, "http_proxy": proxy, "no_proxy": "x.test, .direct.wild.test"})
    assert (
        curl(box, "https://example.test", "http://example.test/a?b", "http://a.direct.wild.test").stdout
        == HELLO + "proxied\nhello from a.direct.wild.test\n"
    )
    assert box.exec("bash", "-c", "head -1 </dev/tcp/unknown.test/7000").stdout == "welcome\n"
    assert "proxy: it answered with status 403" in curl(box, "https://blocked.wild.test", check=False).stderr
    refused(box, "https://denied.test")
    refused(box, "https://private.wild.test")
    upgrade = r"GET /ws HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"
    smuggled = talk(box, "example.test", 80, upgrade + r"\x85GET http://denied.test/ HTTP/1.1\r\n\r\n")
    assert smuggled.stdout.count("proxied") <= 1
    login = "Basic " + base64.b64encode(b"me:p@ss").decode()
    targets = ["example.test:443", "http://example.test/a?b", "unknown.test:7000", "blocked.wild.test:443"]
    assert [entry for entry in seen if not entry[0].endswith("/ws")] == [
        (target, login) for target in targets
    ]


class Recorder(Handler):
    """A proxy that goes nowhere."""

    def do_CONNECT(self):
        self.do_GET()
        self.close_connection = True


@pytest.fixture(scope="module")
def recorder(whole_lab):
    whole_lab.serve(Recorder, 3129, side="home")
    return "http://127.0.0.1:3129"


def test_a_proxy_gets_no_name_that_is_plainly_not_public(sandbox, lab, recorder):
    box = sandbox('networking = { mode = "open"; allow = [ "*.corp" ]; };')
    box.run("up", env={"https_proxy": recorder, "http_proxy": recorder})
    for url in ("http://wiki", "https://wiki.corp", "http://printer.local:631"):
        assert "net allow" in refused(box, url)
    box.run("net", "allow", "localhost.localdomain", "wiki.corp")
    assert "net allow" not in refused(box, "http://localhost.localdomain")
    curl(box, "http://wiki.corp", "http://unknown.test")
    assert [request.path for request in lab.requests] == ["http://wiki.corp/", "http://unknown.test/"]


def test_a_proxy_is_told_of_one_host_only(sandbox, lab, recorder):
    box = sandbox('networking.mode = "open";')
    box.run("up", env={"http_proxy": recorder})
    curl(box, "http://example.test", "-H", "Host: private.test:8080")
    assert [request.headers.get_all("Host") for request in lab.requests] == [["example.test"]]


def test_the_callers_proxy_beats_the_daemons_in_either_spelling(sandbox, lab, recorder):
    box = sandbox('networking.allow = [ "example.test" ];')
    lab.run("daemon", "stop")
    try:
        lab.run("list", env={"http_proxy": recorder, "HTTP_PROXY": recorder})
        for variables in ({}, {"http_proxy": ""}, {"HTTP_PROXY": ""}):
            box.run("up", env=variables)
            curl(box, "http://example.test")
        assert [request.path for request in lab.requests] == ["http://example.test/", "/", "/"]
    finally:
        lab.run("daemon", "stop")


def test_the_hosts_authorities_reach_the_system_store(vm):
    assert vm.sh("env -i curl -sS https://example.test") == HELLO
    rebuild = (
        "b=/etc/ssl/certs/ca-certificates.crt; sed -i '/begin of agentbox/,$d' $b; "
        "! env -i curl -s https://example.test && run-parts /etc/ca-certificates/update.d"
    )
    assert vm.sh(rebuild + " && env -i curl -sS https://example.test", root=True) == HELLO


def test_n2_nodes_fetch(lab_boxes):
    if not shutil.which("node", path="/usr/bin:/usr/local/bin"):
        pytest.skip("Node is not installed")
    script = "fetch('https://example.test').then(r => r.text()).then(t => process.stdout.write(t))"
    assert lab_boxes("bwrap").exec("node", "-e", script).stdout == HELLO


def test_n2_psql(sandbox, lab):
    programs = next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if not programs:
        pytest.skip("PostgreSQL is not installed")
    script = f"""{programs} -N -A trust -U tester /mnt/data >&2 &&
        echo 'host all all all trust' >/mnt/data/pg_hba.conf &&
        exec {programs.parent}/postgres -D /mnt/data -h {PUBLIC} -k /mnt"""
    lab.script("world", "mount -t tmpfs tmpfs /mnt")
    as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    with subprocess.Popen(
        [*lab.enter("world"), *as_nobody, "sh", "-c", script], stderr=subprocess.PIPE
    ) as server:
        try:
            assert any(b"ready to accept" in line for line in server.stderr)
            box = sandbox('networking.allow = [ "db.test:5432" ];')
            psql = [
                programs.parent / "psql",
                "-At",
                "postgresql://tester@db.test/postgres",
                "-c",
                "select 6 * 7",
            ]
            assert box.exec(*psql).stdout == "42\n"
        finally:
            server.terminate()


FLOOD = """
import resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
addresses = [socket.gethostbyname(f"n{i}.flood.test") for i in range(20000)]
held = []
for _ in range(700):
    try:
        connection = socket.create_connection(("chat.test", 7000))
        held += [connection] if connection.recv(99) else []
    except ConnectionError:
        pass
print(len(held), flush=True)
sys.stdin.read()
"""


def test_a_flood_stays_within_its_box(sandbox, lab_boxes, lab):
    box = sandbox('networking.allow = [ "chat.test:7000" ];').up()
    descriptors = Path(f"/proc/{lab.daemon_pid()}/fd")
    other = lab_boxes("bwrap").up()
    before = len(list(descriptors.iterdir()))
    with box.popen(
        "exec", "--", "python3", "-c", FLOOD, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as flood:
        assert 100 <= int(flood.stdout.readline()) <= 500
        assert curl(other, "http://example.test").stdout == HELLO
        assert "connections at once" in refused(box, "http://chat.test:7000")
    wait_until(lambda: len(list(descriptors.iterdir())) <= before)
    assert box.exec("bash", "-c", "head -1 </dev/tcp/chat.test/7000").stdout == "welcome\n"
