"""Hosts for the tests of the bubblewrap backend, which works differently for root."""
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import BUILD, Host

# An account that every Debian and Ubuntu has, with a group of the same name.
PLAIN_USER = "daemon"


def copy_programs(prefix):
    """A build that another account can run, wherever the checkout is."""
    (prefix / "bin").mkdir(parents=True)
    for program in BUILD.glob("agentbox*"):
        if program.is_file():
            shutil.copy(program, prefix / "bin")
    shutil.copytree(BUILD / "data", prefix / "bin/data")
    (prefix / "bin/build.ninja").touch()


@contextmanager
def plain_host(**options):
    """A host whose user is not root."""
    if os.geteuid() != 0:
        with Host(**options) as host:
            yield host
        return
    with tempfile.TemporaryDirectory(prefix="abt-") as folder:
        os.chmod(folder, 0o755)
        copy_programs(Path(folder))
        with Host(prefix=folder, user=PLAIN_USER, **options) as host:
            host.env |= {"PATH": f"{host.bin}:{os.defpath}", "XDG_CACHE_HOME": str(host.root / "cache")}
            yield host


def put(host, path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    host.own(host.home)
    return path


def sleepers(seconds):
    """The pids of `sleep SECONDS` in any box."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if (entry / "cmdline").read_bytes() == f"sleep\0{seconds}\0".encode():
                found.append(int(entry.name))
        except OSError:
            pass
    return found
