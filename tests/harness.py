"""A private agentbox installation for tests and benchmarks: its own home, state, socket and daemon."""
import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("AGENTBOX_BUILD", REPOSITORY / "build"))
SUPPRESSIONS = REPOSITORY / "tests/threads.supp"
SANITIZED = any(mark in (BUILD / "agentboxd").read_bytes() for mark in (b"libasan", b"libtsan"))
# Images take minutes to make, so they are kept between runs, apart from the user's own.
CACHE = Path(os.environ.get("AGENTBOX_TEST_CACHE", Path.home() / ".cache/agentbox-tests"))

FLAKE = """{
  inputs.agentbox.url = "flake:agentbox";
  outputs = { self, agentbox }: {
    packages = agentbox.lib.forAllSystems (hostSystem: {
      agentbox = agentbox.lib.%s {
        inherit hostSystem;
        extraConfig.agentbox = {
          %s
        };
      };
    });
  };
}
"""
SMALL_VM = {"vm.memorySize": "1024", "vm.cores": "2"}


def flake(backend="vm", config=""):
    """A flake whose `agentbox.*` options are config, as Nix text."""
    if backend == "vm":
        config += "".join(f"\n{name} = {value};" for name, value in SMALL_VM.items() if name not in config)
    return FLAKE % ("mkDebianVm" if backend == "vm" else "mkSandbox", config)


def wait_until(condition, timeout=60, what="the condition"):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {timeout} s"
        time.sleep(0.05)
    return value


def end_process(pid, number=signal.SIGKILL):
    """Signals a process and waits until it has ended."""
    try:
        handle = os.pidfd_open(pid)
    except ProcessLookupError:
        return
    signal.pidfd_send_signal(handle, number)
    ended = select.select([handle], [], [], 30)[0]
    os.close(handle)
    assert ended, f"process {pid} did not end"


def process_name(pid):
    """Empty once it has ended."""
    try:
        return Path(f"/proc/{pid}/comm").read_text().strip()
    except OSError:
        return ""


@contextlib.contextmanager
def spare_cache():
    """A cache with the images built so far, for a host that runs `gc`."""
    with tempfile.TemporaryDirectory(prefix="spare-", dir=CACHE) as folder:
        images = Path(folder, "agentbox/images")
        images.mkdir(parents=True)
        for image in CACHE.glob("agentbox/images/*/root.qcow2"):
            shutil.copytree(image.parent, images / image.parent.name, copy_function=os.link)
        yield Path(folder)


class RpcError(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code = error["code"]
        self.kind = error.get("data", {}).get("kind")


class Host:
    """prefix: an installed tree to use in place of the build folder. user: an account to run as."""

    def __init__(self, prefix=None, user=None, env=None, cache=CACHE):
        self.root = Path(tempfile.mkdtemp(prefix="abt-")).resolve()
        self.home = self.root / "home"
        self.state = self.home / ".local/state/agentbox"
        self.socket = self.root / "run/agentbox/agentboxd.sock"
        self.bin = Path(prefix) / "bin" if prefix else BUILD
        self.program = str(self.bin / "agentbox")
        self.user = user
        self.home.mkdir()
        (self.root / "run").mkdir(mode=0o700)
        (self.home / ".gitconfig").write_text(
            "[user]\nname = Test\nemail = test@example.invalid\n" "[init]\ndefaultBranch = main\n"
        )
        self.own(self.root)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("XDG_", "AGENTBOX_", "SSH_", "GIT_"))
        }
        self.env = (
            inherited
            | {
                "HOME": str(self.home),
                "XDG_RUNTIME_DIR": str(self.root / "run"),
                "XDG_CACHE_HOME": str(cache),
                "PATH": f"{self.bin}:{os.environ['PATH']}",
                "NIX_CONFIG": "substituters =",
                "ASAN_OPTIONS": f"log_path={self.root}/sanitizer",
                "TSAN_OPTIONS": f"log_path={self.root}/sanitizer:suppressions={SUPPRESSIONS}",
                "G_SLICE": "always-malloc",  # the sanitizers cannot see into libvirt's use of that allocator
                "UBSAN_OPTIONS": f"log_path={self.root}/sanitizer:print_stacktrace=1:halt_on_error=1",
            }
            | (env or {})
        )
        self.count = 0

    def own(self, path):
        if self.user:
            subprocess.run(["chown", "-R", f"{self.user}:", path], check=True)

    def popen(self, argv, cwd=None, env=None, **options):
        if self.user:
            argv = ["setpriv", "--reuid", self.user, "--regid", self.user, "--init-groups", *argv]
        return subprocess.Popen(
            [str(word) for word in argv], cwd=cwd or self.home, env=self.env | (env or {}), **options
        )

    def command(self, *argv, check=True, input=None, text=True, timeout=900, **options):
        """Runs a program as this host's user. check: True for status 0, False for any, or a status."""
        pipes = {
            "stdin": subprocess.DEVNULL if input is None else subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "errors": "surrogateescape" if text else None,
        }
        with self.popen(argv, **pipes | options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout)
            finally:
                process.kill()
        if check is not False:
            assert process.returncode == (
                0 if check is True else check
            ), f"{argv} exited with {process.returncode}\n{str(stdout)[-3000:]}\n{stderr}"
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def run(self, *arguments, **options):
        return self.command(self.program, *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def connect(self):
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(str(self.socket)):
            self.run("list")
            connection.connect(str(self.socket))
        return connection

    def rpc(self, method, /, **params):
        with self.connect() as connection, connection.makefile("rb") as lines:
            request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            connection.sendall(json.dumps(request).encode() + b"\n")
            reply = next(message for message in map(json.loads, lines) if "method" not in message)
        if "error" in reply:
            raise RpcError(reply["error"])
        return reply["result"]

    def daemon_pid(self):
        return self.json("daemon", "status")["pid"]

    def resident(self):
        """The daemon's resident memory, in bytes."""
        pages = Path(f"/proc/{self.daemon_pid()}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def kill_daemon(self):
        end_process(self.daemon_pid())

    def project(self, backend="vm", config="", files=None, name=None, git=False, allow=True):
        """A new project folder with files {path: text} and an approved flake. Its box is not started."""
        self.count += 1
        path = self.root / f"p{self.count}" / (name or "project")
        box = Box(self, path, backend)
        for relative, content in {".agentbox/flake.nix": flake(backend, config), **(files or {})}.items():
            box.write(relative, content)
        self.own(path.parent)
        if git:
            for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Begin"]):
                box.git(*words)
        if allow:
            box.run("allow")
        return box

    def processes(self):
        """The pids of what this host has started: everything that inherited its home."""
        mark, found = f"HOME={self.home}".encode(), []
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if (
                    mark in (entry / "environ").read_bytes().split(b"\0")
                    or bytes(self.root) + b"/" in (entry / "cmdline").read_bytes()
                ):
                    found.append(int(entry.name))
            except OSError:
                pass
        return found

    def processes_named(self, *prefixes):
        return [pid for pid in self.processes() if process_name(pid).startswith(prefixes)]

    def close(self):
        """Removes every box and process, and fails on a sanitizer's report or a process left behind."""
        try:
            for box in self.json("list")["boxes"]:
                self.run("-C", box["project"], "--box", box["name"], "destroy", "--force", check=False)
            run_folder = self.json("daemon", "status")["run"]
            self.run("daemon", "stop")
            shutil.rmtree(run_folder, ignore_errors=True)
        finally:
            left = []
            for pid in self.processes():
                name = process_name(pid)
                # A session's libvirt daemons linger for two minutes by design.
                left += [name] if name and name not in ("libvirtd", "virtqemud", "virtlogd") else []
                end_process(pid)
            reports = [path.read_text() for path in self.root.glob("sanitizer*")]
            subprocess.run(["chmod", "-R", "u+rwX", self.root], stderr=subprocess.DEVNULL)
            shutil.rmtree(self.root, ignore_errors=True)
        assert not reports, reports[0]
        assert not left, f"left running: {left}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Box:
    """One box of a project."""

    def __init__(self, host, path, backend, name=None):
        self.host, self.path, self.backend, self.name = host, path, backend, name

    def sibling(self, name):
        return Box(self.host, self.path, self.backend, name)

    def argv(self, *arguments):
        return [self.host.program, *(["--box", self.name] if self.name else []), *arguments]

    def run(self, *arguments, **options):
        return self.host.command(*self.argv(*arguments), **{"cwd": self.path} | options)

    def popen(self, *arguments, **options):
        return self.host.popen(self.argv(*arguments), **{"cwd": self.path} | options)

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def rpc(self, method, /, **params):
        return self.host.rpc(method, **{"project": str(self.path), "box": self.name} | params)

    def exec(self, *argv, **options):
        return self.run("exec", "--", *argv, **options)

    def sh(self, text, root=False, **options):
        """The stdout of shell text that must succeed."""
        return self.run("exec", *(["--root"] if root else []), "-c", text, **options).stdout

    def up(self):
        self.run("up")
        return self

    def status(self):
        return self.json("status")

    def destroy(self):
        self.run("destroy", "--force", check=False)

    def git(self, *arguments, **options):
        """git on the host."""
        return self.host.command("git", *arguments, cwd=self.path, **options).stdout

    def write(self, relative, content):
        path = self.path / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def configure(self, config):
        self.write(".agentbox/flake.nix", flake(self.backend, config))
        self.run("allow")
