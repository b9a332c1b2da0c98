import contextlib
import socket
import subprocess

import pytest

# Perl is the one language that both kinds of box are sure to have.
ECHO = r"""use IO::Socket::INET; $| = 1;
$server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ARGV[0]", Listen => 9, ReuseAddr => 1) or die;
print "up\n"; while ($client = $server->accept) { print $client $_ while <$client>; close $client }"""


@contextlib.contextmanager
def serving(box, port):
    with box.popen(
        "exec", "--", "perl", "-e", ECHO, port, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout.readline() == b"up\n"
            yield
        finally:
            server.terminate()


def echoes(lab, port):
    with lab.dial(port) as connection:
        connection.sendall(b"ping")
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile().read() == "ping"


def ports(box):
    return {port["guest"]: port["host"] for port in box.status()["ports"]}


def test_configured_ports_reach_the_guests_loopback(box, lab):
    assert list(ports(box)) == [3000]
    port = ports(box)[3000]
    with serving(box, 3000):
        assert echoes(lab, port)
        with pytest.raises(ConnectionRefusedError):
            lab.dial(port, "192.0.2.1")
    assert f"127.0.0.1:{port}" in box.run("status").stdout


def test_forwards_come_back_and_can_be_removed(sandbox, lab):
    box = sandbox()
    assert box.run("forward", "4000").stdout.startswith("127.0.0.1:4000 ")
    box.run("forward", "4101:4001")
    box.run("forward", "4000")
    box.run("stop")
    with pytest.raises(ConnectionRefusedError):
        lab.dial(4000)
    assert ports(box.up()) == {4000: 4000, 4001: 4101}
    lab.kill_daemon()
    with serving(box, 4001):
        assert echoes(lab, 4101)
        box.run("forward", "--remove", "4001")
        with pytest.raises(ConnectionRefusedError):
            lab.dial(4101)
    assert ports(box) == {4000: 4000}


def test_a_taken_port_gives_way_unless_it_was_named(sandbox, lab):
    box = sandbox("networking.ports = [ 4200 ];")
    with lab.inside("home"), socket.create_server(("127.0.0.1", 4200)), socket.create_server(
        ("127.0.0.1", 4201)
    ):
        notices = box.run("up").stderr + box.run("forward", "4201").stderr
        for guest, host in ports(box).items():
            assert host != guest and f"port {guest} is at 127.0.0.1:{host}" in notices
        assert "127.0.0.1:4200: Address already in use" in box.run("forward", "4200:5000", check=1).stderr
        with serving(box, 4201):
            assert echoes(lab, ports(box)[4201])
    box.configure("")
    assert ports(box.up()) == {4201: 4201}


def test_bad_ports(sandbox):
    box = sandbox("networking.hostPorts = [ 9000 ];")
    for text in ("0", "70000", "x", ":80", "80:", "1:2:3"):
        assert "HOSTPORT:PORT" in box.run("forward", text, check=2).stderr
    assert "leads to the host" in box.run("forward", "9000", check=1).stderr
    box.configure("networking = { hostPorts = [ 9000 ]; ports = [ 9000 ]; };")
    assert "in both" in box.run("up", check=1).stderr
