"""The .deb of the build under test, made once."""
import atexit
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import BUILD, REPOSITORY


@functools.cache
def deb():
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("dpkg-dev is not installed")
    folder = tempfile.mkdtemp(prefix="abt-deb-")
    atexit.register(shutil.rmtree, folder)
    printed = subprocess.check_output([REPOSITORY / "scripts/build-deb", folder, BUILD], text=True)
    return Path(printed.strip())


def depends():
    field = subprocess.check_output(["dpkg-deb", "--field", deb(), "Depends"], text=True)
    return [entry.split()[0] for entry in field.split(",")]
