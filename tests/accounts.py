"""Ordinary users, and an installation outside the checkout that they can run."""
import contextlib
import json
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import BUILD, CACHE, Host

# What a login has: none of root's sbin folders, and nothing in root's home.
USER_PATH = "/usr/local/bin:/usr/bin:/bin"


@contextlib.contextmanager
def account(*options):
    """A new account, as plain `useradd` makes it. For root."""
    name = f"abt{secrets.token_hex(4)}"
    subprocess.run(["/usr/sbin/useradd", *options, name], check=True)
    uid = subprocess.run(["id", "-u", name], capture_output=True, text=True, check=True).stdout.strip()
    try:
        yield name
    finally:
        subprocess.run(["/usr/sbin/userdel", "--force", name], check=True, capture_output=True)
        # The next account gets the same uid.
        shutil.rmtree(f"/tmp/agentbox-{uid}", ignore_errors=True)


@contextlib.contextmanager
def installation():
    """The prefix of a fresh `meson install`."""
    options = json.loads((BUILD / "meson-info/intro-buildoptions.json").read_text())
    prefix = next(option["value"] for option in options if option["name"] == "prefix")
    with tempfile.TemporaryDirectory(prefix="abt-prefix-") as folder:
        subprocess.run(["meson", "install", "-C", BUILD, "--no-rebuild", "--quiet",
                        "--destdir", f"{folder}/stage"], check=True, umask=0o022)
        os.rename(f"{folder}/stage{prefix}", f"{folder}/prefix")
        os.chmod(folder, 0o755)
        yield Path(folder) / "prefix"


def user_host(prefix, user):
    """A host with an empty cache of its own, run by user (None: ourselves)."""
    host = Host(prefix=prefix, user=user)
    del host.env["XDG_CACHE_HOME"]
    if user:
        host.env |= {"PATH": f"{host.bin}:{USER_PATH}", "USER": user, "LOGNAME": user}
    return host


@contextlib.contextmanager
def ordinary_host():
    """A host that an ordinary user runs, with the images that the tests have built so far."""
    if os.geteuid() != 0:
        with Host() as host:
            yield host
        return
    with account() as name, installation() as prefix, user_host(prefix, name) as host:
        cache = host.home / ".cache/agentbox"
        cache.mkdir(parents=True)
        subprocess.run(["cp", "-a", CACHE / "agentbox/images", cache], check=True)
        host.own(host.home)
        yield host
