"""Comparing a project's files on the host and in a box."""
import io
import os
import stat
import tarfile

APART = (".git", ".agentbox")


def on_host(root):
    """{path: (mode, bytes) for a file, or the target for a symlink}"""
    found = {}
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in APART]
        for path in (os.path.join(folder, name) for name in folders + files if name not in APART):
            mode = os.lstat(path).st_mode
            if stat.S_ISLNK(mode):
                found[os.path.relpath(path, root)] = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    found[os.path.relpath(path, root)] = (stat.S_IMODE(mode), file.read())
    return found


def from_tar(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {
            os.path.normpath(entry.name): entry.linkname
            if entry.issym()
            else (entry.mode, archive.extractfile(entry).read())
            for entry in archive
            if not entry.isdir()
        }


def in_box(box, folder="."):
    excludes = [f"--exclude={name}" for name in APART]
    return from_tar(box.exec("tar", "-C", folder, *excludes, "-c", ".", text=False).stdout)


def numbered(count, **changed):
    """Lines "1" to count, with line N replaced where lN=TEXT is given."""
    return "".join(f"{changed.get(f'l{number}', number)}\n" for number in range(1, count + 1))
