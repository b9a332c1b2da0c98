"""A small internet for the network's tests: two network namespaces that lead nowhere else.

The daemon runs in `home`, and the servers and the name server in `world`. It takes root to make them.
"""
import contextlib
import copy
import ctypes
import gzip
import http.server
import json
import os
import select
import socket
import socketserver
import ssl
import struct
import subprocess
import threading

from harness import Host

CLONE_NEWNET = 0x40000000
HOME, PUBLIC, PRIVATE, LINK_LOCAL = "192.0.2.1", "192.0.2.2", "10.9.0.2", "169.254.7.7"
CERTIFIED = ["example.test", "api.example.test", "other.test", "localhost"]
# Any other name under .test is PUBLIC.
ADDRESSES = {
    "private": PRIVATE,
    "loopback": "127.0.0.1",
    "linklocal": LINK_LOCAL,
    "home": HOME,
    "unknown": None,
}
FROM_ENV = "value-" + os.urandom(8).hex()
HOST_SETTINGS = ("proxy", "cert", "ca_bundle", "cainfo", "npm_config", "pip_", "goproxy")


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **fields):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **fields}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def chunks(self, parts):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for part in parts:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")

    def events(self):
        yield b"first\n"
        self.server.lab.go_on.wait(60)
        yield b"second\n"

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = []
        while not parts or parts[-1]:
            parts.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(parts)

    def do_GET(self):
        self.body = self.read_body()
        self.server.lab.requests.append(copy.copy(self))
        _, route, rest = (self.path + "/").split("/", 2)
        fields = json.dumps(dict(self.headers)).encode()
        if route == "bytes":
            self.reply(bytes(int(rest[:-1])))
        elif route == "echo":
            self.reply(fields, Echo=self.headers.get("Authorization", ""))
        elif route == "gzip":
            self.reply(gzip.compress(fields), **{"Content-Encoding": "gzip"})
        elif route == "dribble":
            self.chunks(fields[i:i + 3] for i in range(0, len(fields), 3))
        elif route == "events":
            self.chunks(self.events())
        elif route == "redirect":
            self.reply(b"", 302, Location=f"https://{rest}")
        elif route == "files":
            path = self.server.lab.root / "files" / rest[:-1].partition("?")[0]
            self.reply(path.read_bytes() if path.is_file() else b"", 200 if path.is_file() else 404)
        else:
            self.reply(f"hello from {self.headers['Host']}\n".encode())

    do_HEAD = do_POST = do_GET


class Greeter(socketserver.StreamRequestHandler):
    """Speaks first, as SSH and MySQL servers do, then echoes."""

    def handle(self):
        self.wfile.write(b"welcome\n")
        while data := self.request.recv(65536):
            self.wfile.write(data)


class NameServer(socketserver.BaseRequestHandler):
    def handle(self):
        query, listener = self.request
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1:at + 1 + query[at]].decode())
            at += query[at] + 1
        self.server.lab.lookups.append(".".join(labels))
        address = self.server.lab.addresses.get(labels[0], PUBLIC) if labels[-1] == "test" else None
        record = (
            b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address)
            if address and query[at + 2] == 1
            else b""
        )
        header = query[:2] + struct.pack(">5H", 0x8180 if address else 0x8183, 1, bool(record), 0, 0)
        listener.sendto(header + query[12:at + 5] + record, self.client_address)


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024
    tls = None

    def finish_request(self, request, address):
        self.lab.connections.append(request.getsockname())
        with contextlib.suppress(OSError), self.tls.wrap_socket(
            request, server_side=True
        ) if self.tls else request as connection:
            super().finish_request(connection, address)


class Lab(Host):
    """A Host whose commands, and so whose daemon, see only the lab."""

    def __init__(self):
        super().__init__()
        self.env = {
            name: value
            for name, value in self.env.items()
            if not any(word in name.lower() for word in HOST_SETTINGS)
        }
        self.env |= {"SSL_CERT_FILE": str(self.root / "ca.pem"), "LAB_TOKEN": FROM_ENV}
        self.requests, self.lookups, self.connections, self.servers = [], [], [], []
        self.addresses = dict(ADDRESSES)
        self.go_on = threading.Event()
        self.holders = {name: self.hold_namespace() for name in ("home", "world")}
        (self.root / "resolv.conf").write_text(f"nameserver {PUBLIC}\n")
        (self.root / "hosts").write_text("127.0.0.1 localhost\n")
        self.script(
            "home",
            f"""
            mount --bind {self.root}/resolv.conf /etc/resolv.conf; mount --bind {self.root}/hosts /etc/hosts
            ip link add lab type veth peer name lab netns {self.holders["world"].pid}
            ip address add {HOME}/24 dev lab; ip link set lab up; ip route add default via {PUBLIC}""",
        )
        self.script(
            "world",
            f"""
            ip address add {PUBLIC}/24 dev lab; ip address add {PRIVATE} dev lab
            ip address add {LINK_LOCAL} dev lab; ip link set lab up""",
        )
        self.tls = make_certificates(self.root, CERTIFIED)
        self.serve(NameServer, 53, kind=socketserver.UDPServer)
        for port in (80, 8080):
            self.serve(Handler, port)
        self.serve(Handler, 443, tls=self.tls)
        self.serve(Greeter, 7000)
        self.serve(Handler, 9000, side="home")

    @staticmethod
    def hold_namespace():
        holder = subprocess.Popen(
            [
                "unshare",
                "--net",
                "--mount",
                "--propagation",
                "slave",
                "sh",
                "-c",
                "ip link set lo up && echo && exec cat",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert holder.stdout.readline(), "cannot make a network namespace"
        return holder

    def enter(self, side, cwd="/"):
        return ["nsenter", "--target", str(self.holders[side].pid), "--net", "--mount", f"--wdns={cwd}"]

    def script(self, side, text):
        subprocess.run([*self.enter(side), "sh", "-ec", text], check=True)

    def popen(self, argv, cwd=None, **options):
        return super().popen([*self.enter("home", cwd or self.home), *argv], **options)

    @contextlib.contextmanager
    def inside(self, side):
        """Sockets that this thread makes meanwhile belong to that side."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as back, open(
            f"/proc/{self.holders[side].pid}/ns/net"
        ) as there:
            assert setns(there.fileno(), CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(back.fileno(), CLONE_NEWNET) == 0

    def serve(self, handler, port, side="world", tls=None, kind=Server):
        with self.inside(side):
            server = kind((PUBLIC if port == 53 else "0.0.0.0", port), handler)
        server.lab, server.tls = self, tls
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        self.servers.append(server)

    def dial(self, port, address="127.0.0.1"):
        with self.inside("home"):
            return socket.create_connection((address, port), 60)

    def forget(self):
        for records in (self.requests, self.lookups, self.connections):
            records.clear()
        self.go_on.clear()

    def close(self):
        try:
            super().close()
        finally:
            for server in self.servers:
                server.shutdown()
                server.server_close()
            for holder in self.holders.values():
                holder.communicate()


def relay(one, other):
    """Joins two sockets until either closes."""
    while True:
        source = select.select([one, other], [], [])[0][0]
        if not (data := source.recv(65536)):
            return
        (other if source is one else one).sendall(data)


def make_certificates(folder, names):
    """Writes ca.pem, server.pem and server.key, and returns a server's context."""
    new = [
        "openssl",
        "req",
        "-x509",
        "-nodes",
        "-days",
        "2",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
    ]
    for words in (
        ["-subj", "/CN=Test authority", "-keyout", "ca.key", "-out", "ca.pem"],
        [
            "-subj",
            "/CN=Test server",
            "-keyout",
            "server.key",
            "-out",
            "server.pem",
            "-CA",
            "ca.pem",
            "-CAkey",
            "ca.key",
            "-addext",
            "basicConstraints=CA:FALSE",
            "-addext",
            "subjectAltName=" + ",".join(f"DNS:{name}" for name in names),
        ],
    ):
        subprocess.run(new + words, cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context


def lab_obstacle():
    """Why this machine cannot have a lab, or None."""
    if os.geteuid() != 0:
        return "the network's tests need root, to make network namespaces"
    tried = subprocess.run(
        ["unshare", "--net", "ip", "link", "add", "type", "veth"], capture_output=True, text=True
    )
    return f"cannot make a network namespace: {tried.stderr}" if tried.returncode else None
