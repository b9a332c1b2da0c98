"""A client of agentboxd's socket: JSON-RPC 2.0, one message a line."""

import base64
import functools
import json
import os
import socket
import struct
import subprocess
from typing import Any, Self, Sequence

Json = dict[str, Any]

MAX_LINE = 32 << 20
MAX_DOWNLOAD = 1 << 30
PIECE = 8 << 20


class AgentboxError(Exception):
    """The daemon refused or failed a call. `kind` is a word for programs to test, such as "not-found"."""

    def __init__(self, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind


def default_socket_path() -> str:
    """Where the `agentbox` command looks."""
    if chosen := os.environ.get("AGENTBOX_SOCKET"):
        return chosen
    runtime, uid = os.environ.get("XDG_RUNTIME_DIR", ""), os.geteuid()
    if not runtime.startswith("/") or (os.path.exists(runtime) and not os.access(runtime, os.W_OK)):
        runtime = f"/run/user/{uid}" if uid else "/run"
        if not os.access(runtime, os.W_OK):
            return f"/tmp/agentbox-{uid}/agentboxd.sock"
    return f"{runtime}/agentbox/agentboxd.sock"


class Connection:
    """Carries one call, which the daemon cancels if the connection closes. Starts the daemon if need be."""

    def __init__(self, socket_path: str | None = None, program: str = "agentbox") -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._lines = self._socket.makefile("rb")
        try:
            self._connect(socket_path or default_socket_path(), program)
        except BaseException:
            self.close()
            raise

    def _connect(self, path: str, program: str) -> None:
        try:
            self._socket.connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            environment = os.environ | {"AGENTBOX_SOCKET": path}
            started = subprocess.run([program, "list"], env=environment, capture_output=True, text=True)
            if started.returncode:
                raise ConnectionError(f"cannot start agentboxd: {started.stderr.strip()}") from None
            self._socket.connect(path)
        _, uid, _ = struct.unpack("iII", self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid != os.geteuid():
            raise ConnectionError(f"{path} is served by another user")

    def _send(self, message: Json) -> None:
        line = json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"
        if len(line) > MAX_LINE:
            raise AgentboxError("the request is larger than the limit of 32 MiB", "limit")
        self._socket.sendall(line)

    def request(self, method: str, params: Json) -> None:
        self._send({"id": 1, "method": method, "params": params})

    def cancel(self) -> None:
        self._send({"method": "cancel", "params": {"id": 1}})

    def receive(self, notification: str | None = None) -> Json:
        """The call's result or, if it comes first, the params of the named notification."""
        for line in self._lines:
            if not line.endswith(b"\n"):
                break
            message = json.loads(line)
            if error := message.get("error"):
                raise AgentboxError(error["message"], error.get("data", {}).get("kind"))
            if message.get("method") in (None, notification):
                return dict(message.get("result", message.get("params")))
        raise ConnectionError("the connection to agentboxd ended")

    def close(self) -> None:
        self._lines.close()
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Box:
    """A project's own box, or through create() a fresh one. Any number of threads may use it."""

    def __init__(
        self,
        project: str | os.PathLike[str],
        name: str = "default",
        *,
        socket_path: str | None = None,
        program: str = "agentbox",
    ) -> None:
        self.project, self.name = os.path.abspath(project), name
        self._daemon = (socket_path, program)
        self._lease: Connection | None = None

    @classmethod
    def create(
        cls,
        project: str | os.PathLike[str] | None = None,
        *,
        backend: str = "bwrap",
        allow: Sequence[str] = (),
        discard: bool = False,
        socket_path: str | None = None,
        program: str = "agentbox",
    ) -> Self:
        """A box with a copy of the project, which can reach only the hosts in `allow`.

        It lasts until dispose() or the end of this process."""
        lease = Connection(socket_path, program)
        try:
            folder = None if project is None else os.path.abspath(project)
            hosts = [allow] if isinstance(allow, str) else list(allow)
            lease.request(
                "lease", {"project": folder, "backend": backend, "allow": hosts, "discard": discard}
            )
            place = lease.receive("ready")
        except BaseException:
            lease.close()
            raise
        box = cls(place["project"], place["box"], socket_path=socket_path, program=program)
        box._lease = lease
        return box

    def dispose(self) -> str | None:
        """Destroys a box from create(). Returns the path of a patch of what was not pulled, if any."""
        lease, self._lease = self._lease, None
        if lease is None:
            return None
        with lease:
            lease.cancel()
            return lease.receive().get("patch")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dispose()

    def call(self, method: str, /, **params: object) -> Json:
        """Any method of the daemon that takes a box. A parameter that is None counts as absent."""
        with Connection(*self._daemon) as connection:
            connection.request(method, {"project": self.project, "box": self.name, **params})
            return connection.receive()

    @functools.cached_property
    def workspace(self) -> str:
        """The folder in the box where commands start and relative paths begin."""
        return str(self.call("fs.ls", limit=1)["path"])

    def upload(self, path: str, content: bytes) -> None:
        for at in range(0, len(content) or 1, PIECE):
            end = at + PIECE
            piece = base64.b64encode(content[at:end]).decode()
            self.call("fs.write", path=path, content=piece, encoding="base64", append=at > 0)

    def download(self, path: str) -> bytes:
        pieces = []
        for offset in range(0, MAX_DOWNLOAD, PIECE):
            piece = self.call("fs.read", path=path, offset=offset, maxBytes=PIECE, encoding="base64")
            pieces.append(base64.b64decode(piece["content"]))
            if "nextOffset" not in piece:
                return b"".join(pieces)
        raise AgentboxError(f"{path} is over the limit of 1 GiB for a download", "limit")

    def diff(self, *paths: str) -> str:
        """The box's changes to the project, as a patch."""
        return str(self.call("diff", paths=paths)["patch"])

    def pull(self, *paths: str) -> Json:
        """Merges the box's changes into the project on the host."""
        result = self.call("pull", paths=paths)
        if problem := result.get("problem"):
            raise AgentboxError(problem, "conflict")
        return result
