"""Gathers the stand-in's parts: the Debian image's kernel and modules, and programs of this machine."""
import re
import shutil
import subprocess
import tarfile
from pathlib import Path, PurePosixPath

PROGRAMS = ["mkfs.erofs", "git"]
MODULES = re.compile(r"virtio.*|ext4|crc32c_generic|erofs|overlay|dummy|nf_tables|nft_.*")


def missing():
    """Why this machine cannot make a stand-in, or None."""
    absent = [name for name in ["busybox", *PROGRAMS] if not shutil.which(name)]
    if absent:
        return f"not installed: {', '.join(absent)}"
    if subprocess.run(["ldd", shutil.which("busybox")], capture_output=True).returncode == 0:
        return "busybox is not the static one"
    return None


def add_program(name, parts):
    shutil.copy(shutil.which(name), parts / "dynamic" / name)
    libraries = subprocess.check_output(["ldd", shutil.which(name)], text=True)
    for arrow, path in re.findall(r"(=> )?(/\S+) \(0x", libraries):
        shutil.copy(path, parts / "lib" / (Path(path).name if arrow else "loader"))


def add_modules(base_tar, parts):
    with tarfile.open(base_tar) as archive:
        members = {PurePosixPath(member.name): member for member in archive if "/modules/" in member.name}
        index = next(path for path in members if path.name == "modules.dep")
        wanted = {"modules.dep", "modules.alias"}
        for line in archive.extractfile(members[index]).read().decode().splitlines():
            files = line.replace(":", "").split()
            if MODULES.fullmatch(PurePosixPath(files[0]).name.split(".")[0]):
                wanted.update(files)
        for name in wanted:
            target = parts / "lib" / "modules" / index.parent.name / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(archive.extractfile(members[index.parent / name]).read())


def gather(base, parts):
    """`base` is a folder of the image cache, with base.tar and its kernel."""
    for folder in ("bin", "dynamic", "lib"):
        (parts / folder).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), parts / "bin")
    shutil.copy(base / "kernel", parts)
    for name in PROGRAMS:
        add_program(name, parts)
    # The C library loads it when a thread exits, so ldd does not show it.
    unwinder = subprocess.check_output(["cc", "-print-file-name=libgcc_s.so.1"], text=True)
    shutil.copy(unwinder.strip(), parts / "lib")
    add_modules(base / "base.tar", parts)
