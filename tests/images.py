"""The Debian image's builder, run without a daemon."""
import subprocess
from pathlib import Path

from harness import CACHE, REPOSITORY

BUILDER = REPOSITORY / "daemon/image/debian/build-image"


def build_image(cache=CACHE / "agentbox", packages="", **options):
    """The folder of bookworm's image with these apt packages."""
    printed = subprocess.check_output([BUILDER, cache, "bookworm", packages, ""], text=True, **options)
    return Path(printed.strip())


def shared_base():
    """The bootstrap that the tests' image was made from."""
    kernel = build_image() / "kernel"
    return next(path.parent for path in CACHE.glob("agentbox/bases/*/kernel") if path.samefile(kernel))


def seed_base(cache):
    """Spares another cache its bootstrap."""
    (cache / "bases").mkdir(parents=True)
    subprocess.run(["cp", "-r", shared_base(), cache / "bases"], check=True)
