"""The box's network against QEMU's user networking, and a forwarded port against `ssh -L`."""

import contextlib
import platform
import socket
import ssl
import subprocess
import threading
from pathlib import Path
from typing import IO, Any, Callable, ContextManager, Iterator, Optional

from bench.runner import Bench
from harness import CACHE, Box, Host
from netlab import Lab, lab_obstacle, make_certificates

PEER = "QEMU user networking"
PEER_HOST = "10.0.2.2"
HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
MIB = bytes(1 << 20)
# Not `print`, whose small writes would make the server the slowest part.
SOURCE = r"""use IO::Socket::INET; $| = 1; $mib = "\0" x 2**20;
$server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:3000", Listen => 9) or die; print "up\n";
while ($client = $server->accept) { $n = <$client>; syswrite $client, $mib for 1 .. $n; close $client }"""


def answer(listener: socket.socket, tls: Optional[ssl.SSLContext]) -> None:
    """Answers GET /N with N MiB, one request to a connection, until the listener is shut down."""
    with contextlib.suppress(OSError):
        while True:
            plain = listener.accept()[0]
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with tls.wrap_socket(plain, server_side=True) if tls else plain as client:
                count = int(client.recv(4096).split()[1][1:].partition(b"?")[0])
                client.sendall(HEAD % (count << 20))
                for _ in range(count):
                    client.sendall(MIB)


def at_home(host: Host) -> ContextManager[Any]:
    return host.inside("home") if isinstance(host, Lab) else contextlib.nullcontext()


@contextlib.contextmanager
def server(host: Host, tls: Optional[ssl.SSLContext]) -> Iterator[int]:
    with at_home(host):
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        threading.Thread(target=answer, args=(listener, tls), daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


class Shell:
    """A running sh in either guest, so that neither pays for a way in."""

    def __init__(self, process: Any) -> None:
        self.input: IO[bytes] = process.stdin
        self.output: IO[bytes] = process.stdout

    def run(self, text: str) -> None:
        self.input.write(f"{text}\necho status=$?.\n".encode())
        self.input.flush()
        line = next(line for line in self.output if b"status=" in line and b"$" not in line)
        if b"status=0." not in line:
            raise RuntimeError(f"failed in the guest: {text}")


@contextlib.contextmanager
def shell_of(process: Any) -> Iterator[Shell]:
    with process:
        try:
            yield Shell(process)
        finally:
            process.kill()


@contextlib.contextmanager
def peer_shell(bench: Bench, host: Host, box_cmdline: str) -> Iterator[Shell]:
    """The same kernel, parameters, CPU model, cores and memory as the box, with a virtio network card."""
    image = CACHE / "agentbox/bench/stock-debian"
    if not image.exists():
        subprocess.run([Path(__file__).with_name("stock-debian.sh"), image], check=True, stdout=2)
    arm, kvm = platform.machine() == "aarch64", bench.accelerator == "KVM"
    argv = [
        f"qemu-system-{platform.machine()}",
        "-nodefaults",
        "-display",
        "none",
        "-no-reboot",
        "-machine",
        "virt,gic-version=max" if arm else "q35",
        "-accel",
        bench.accelerator.lower(),
        "-cpu",
        "host" if kvm else "cortex-a57" if arm else "Nehalem",
        "-smp",
        "2",
        "-m",
        "1024",
        "-serial",
        "stdio",
        "-kernel",
        "kernel",
        "-initrd",
        "initrd",
        "-nic",
        "user,model=virtio-net-pci",
        "-drive",
        "file=root.qcow2,if=virtio,snapshot=on",
        "-append",
        f"console={'ttyAMA0' if arm else 'ttyS0'} root=/dev/vda rw quiet panic=-1 init=/bin/sh "
        f"net.ifnames=0 {box_cmdline}",
    ]
    with shell_of(host.popen(argv, cwd=image, stdin=subprocess.PIPE, stdout=subprocess.PIPE)) as shell:
        next(line for line in shell.output if b"job control" in line)
        shell.run("/usr/lib/klibc/bin/ipconfig eth0 && echo nameserver 10.0.2.3 >/etc/resolv.conf")
        yield shell


def outbound(bench: Bench, host: Host, box: Box, http: int, https: int) -> None:
    size = 64 if bench.quick else 256
    curl = "curl -sSf -o /dev/null"
    secure = f"{curl} --cacert /tmp/ca.pem https://localhost:{https}"
    trust = f"cat >/tmp/ca.pem <<END\n{(host.root / 'ca.pem').read_text()}END"
    # The measure, the command, how often it runs, and the target.
    rows: list[tuple[str, str, int, Optional[float]]] = [
        (f"download of {size} MiB", f"{curl} http://localhost:{http}/{size}", 5, 2),
        ("500 short connections", f"{curl} 'http://localhost:{http}/0?[1-500]'", 5, 1),
        ("download of 32 MiB over TLS", f"{secure}/32", 3, None),
        ("50 TLS connections", f"{secure}/0?[1-50]", 3, None),
    ]
    if isinstance(host, Lab):
        by_name = f"{curl} 'http://loopback.test:{http}/0?[1-500]'"
        rows += [
            ("500 name lookups", "getent ahostsv4 $(seq -f n%g.test 500) >/dev/null", 3, None),
            ("500 short connections to a name", by_name, 3, None),
        ]
    else:
        bench.skip("name lookups", "a name server of its own takes root")

    def timed(shell: Shell, text: str, runs: int) -> float:
        return bench.time(lambda: shell.run(text), runs)

    with shell_of(
        box.popen("exec", "--", "sh", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    ) as ours, peer_shell(bench, host, box.sh("cat /proc/cmdline").strip()) as theirs:
        for shell in (ours, theirs):
            shell.run(f"{trust}\ncurl --version >/dev/null")
        peer_times = {}
        for measure, text, runs, factor in rows:
            peer_text = text.replace(curl, f"{curl} --connect-to ::{PEER_HOST}:")
            mine, peer_times[text] = timed(ours, text, runs), timed(theirs, peer_text, runs)
            bench.faster(measure, mine, PEER, peer_times[text], by=factor)
        box.run("secret", "set", "KEY", "--host", f"localhost:{https}", input="not-a-real-key")
        ours.run('cat "$NODE_EXTRA_CA_CERTS" >/tmp/ca.pem')
        for measure, text, runs, _ in rows[2:4]:
            mine = timed(ours, text, runs)
            bench.faster(f"{measure}, to a host with a secret", mine, PEER, peer_times[text], by=None)


def fetch(host: Host, port: int, size: int) -> Callable[[], None]:
    def work() -> None:
        with at_home(host), socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"%d\n" % size)
            if sum(iter(lambda: len(connection.recv(1 << 20)), 0)) != size << 20:
                raise RuntimeError("the forwarded download was cut short")

    return work


def inbound(bench: Bench, host: Host, box: Box) -> None:
    size = 32 if bench.quick else 128
    port = box.json("forward", "3000")["host"]
    with at_home(host), socket.create_server(("127.0.0.1", 0)) as spare:
        tunnel = spare.getsockname()[1]
    ssh = [*bench.ssh(box, "-L", f"127.0.0.1:{tunnel}:127.0.0.1:3000"), "perl"]
    with shell_of(host.popen(ssh, stdin=subprocess.PIPE, stdout=subprocess.PIPE)) as source:
        source.input.write(SOURCE.encode())
        source.input.close()
        source.output.readline()
        ours, theirs = bench.time(fetch(host, port, size), 5), bench.time(fetch(host, tunnel, size), 3)
    bench.faster(f"{size} MiB through a forwarded port", ours, "ssh -L", theirs, by=10)


def run(bench: Bench) -> None:
    with contextlib.ExitStack() as stack:
        host = bench.host
        if not lab_obstacle():
            # The image cannot be built from inside the lab.
            host.project().up().destroy()
            host = stack.enter_context(Lab())
        tls = make_certificates(host.root, ["localhost"])
        http, https = stack.enter_context(server(host, None)), stack.enter_context(server(host, tls))
        config = f'networking = {{ hostPorts = [ {http} {https} ]; allow = [ "loopback.test:*" ]; }};'
        box = host.project(config=config)
        box.run("up", env={"SSL_CERT_FILE": str(host.root / "ca.pem")})
        outbound(bench, host, box, http, https)
        inbound(bench, host, box)
