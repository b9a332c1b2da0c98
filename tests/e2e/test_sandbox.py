"""The bubblewrap backend, seen from inside, under an ordinary user and under root."""
import errno
import os
import platform
import shutil
import socket
import stat
from pathlib import Path
from subprocess import PIPE

import pytest
from harness import Host, wait_until
from sandboxes import plain_host, put, sleepers

PYTHON = "/usr/bin/python3"
SECRET = "only-on-the-host"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(scope="module", params=["user", pytest.param("root", marks=as_root)])
def owner(request):
    env = {"HOST_TOKEN": SECRET, "SSH_AUTH_SOCK": f"/{SECRET}", "DBUS_SESSION_BUS_ADDRESS": SECRET}
    with (plain_host if request.param == "user" else Host)(env=env) as host:
        yield host


@pytest.fixture(scope="module")
def sandbox(owner):
    files = {"README": "hello\n", ".gitignore": ".env\n", ".env": SECRET}
    return owner.project("bwrap", files=files, git=True).up()


def errno_of(box, statement):
    """What a Python statement fails with in the box; 0 if it works."""
    script = f"""import ctypes, fcntl, os, socket, termios
libc = ctypes.CDLL(None, use_errno=True)
def c(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
try:
    {statement}
    print(0)
except OSError as error:
    print(error.errno)"""
    return int(box.exec(PYTHON, "-c", script).stdout)


def test_every_namespace_is_the_boxs_own(sandbox):
    links = [f"/proc/self/ns/{name}" for name in ("user", "mnt", "pid", "ipc", "uts", "net")]
    inside = sandbox.exec("readlink", *links).stdout.split()
    assert len(inside) == len(links) and not set(inside) & set(map(os.readlink, links))
    assert (
        sandbox.sh("id -un; id -u; uname -n; echo $HOME $PWD")
        == "dev\n1000\ndev-vm\n/home/dev /home/dev/project\n"
    )


def test_the_hosts_environment_stays_out(sandbox):
    seen = sandbox.sh("env; cat /proc/*/environ /proc/*/cmdline 2>/dev/null; true")
    assert "HOME=/home/dev" in seen and SECRET not in seen and "XDG_RUNTIME_DIR" not in seen


def test_the_home_other_projects_and_sockets_are_invisible(owner, sandbox):
    key = put(owner, owner.home / ".ssh/id_ed25519", SECRET)
    other = owner.project("bwrap", allow=False).path
    run_folder = owner.json("daemon", "status")["run"]
    for path in (
        key,
        owner.state,
        owner.socket,
        run_folder,
        other,
        sandbox.path,
        ".env",
        "/run/user",
        "/run/dbus",
        "/var/run",
        "/nix/var",
    ):
        sandbox.exec("test", "-e", path, check=1)
    assert sandbox.sh("cat README") == "hello\n"


def test_a_project_or_a_home_in_a_system_folder_is_covered():
    """The daemon runs in a mount namespace whose /opt is a folder of the test's."""
    with plain_host() as host:
        for path in ("opt/app/code", "opt/home/.ssh/key", "opt/tool/data"):
            put(host, host.home / path, "text")
        result = host.command(
            "bwrap",
            "--dev-bind",
            "/",
            "/",
            "--bind",
            host.home / "opt",
            "/opt",
            host.program,
            "-C",
            "/opt/app",
            "run",
            "-c",
            "find /opt . -type f",
            env={"HOME": "/opt/home"},
        )
        assert result.stdout == "/opt/tool/data\n./code\n"


@as_root
def test_ssh_starts_although_the_hosts_config_includes_a_file():
    """As systemd's drop-in does. The daemon runs in a mount namespace that has one."""
    with Host() as host:
        put(host, host.home / "ssh/ssh_config", "Include /etc/ssh/more\n")
        put(host, host.home / "ssh/more", "Port 23\n")
        put(host, host.home / "ssh/ssh_known_hosts", "known\n")
        script = 'mount --bind ssh /etc/ssh && exec "$0" run -c "ssh -G host >&2 && cat /etc/ssh/*"'
        assert host.command("unshare", "-m", "sh", "-c", script, host.program).stdout == "known\n"


def test_the_hosts_abstract_sockets_and_loopback_are_out_of_reach(owner, sandbox):
    name = f"\0{owner.root.name}"
    with socket.socket(socket.AF_UNIX) as abstract, socket.create_server(("127.0.0.1", 0)) as server:
        abstract.bind(name)
        abstract.listen()
        assert errno_of(sandbox, f"socket.socket(socket.AF_UNIX).connect({name!r})") == errno.ECONNREFUSED
        assert errno_of(sandbox, f"socket.create_connection({server.getsockname()})") == errno.ECONNREFUSED


def test_only_the_boxs_own_folders_are_writable(sandbox):
    mounts = [line.split() for line in sandbox.sh("cat /proc/self/mountinfo").splitlines()]
    writable = {fields[4] for fields in mounts if "rw" in fields[5].split(",")}
    assert {path for path in writable if not path.startswith(("/dev", "/proc"))} == {
        "/home/dev",
        "/tmp",
        "/var/tmp",
        "/run/agentbox",
    }
    for path in ("/new", "/usr/new", "/etc/new", "/etc/passwd"):
        assert errno_of(sandbox, f"open({path!r}, 'a')") == errno.EROFS


def test_there_are_no_privileges(sandbox):
    for pid in ("self", "1"):
        status = dict(line.split(":\t") for line in sandbox.sh(f"cat /proc/{pid}/status").splitlines())
        assert {int(status[f"Cap{name}"], 16) for name in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
        assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert "has no root" in sandbox.run("exec", "--root", "--", "true", check=125).stderr
    assert errno_of(sandbox, "socket.sethostname('other')") == errno.EPERM


def test_the_filter_refuses_typing_into_a_terminal_and_the_like(sandbox):
    for request in ("termios.TIOCSTI", "termios.TIOCSTI | 1 << 32", "termios.TIOCLINUX"):
        statement = f"c(libc.ioctl(os.open('/dev/null', 0), ctypes.c_ulong({request}), b'x'))"
        assert errno_of(sandbox, statement) == errno.EPERM  # ENOTTY without the filter
    assert errno_of(sandbox, "socket.socket(socket.AF_PACKET, socket.SOCK_RAW)") == errno.EAFNOSUPPORT
    assert errno_of(sandbox, "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)") == errno.EPROTONOSUPPORT
    assert errno_of(sandbox, "socket.socket().setsockopt(socket.SOL_IP, 64, 0)") == errno.ENOTSUP  # iptables
    assert errno_of(sandbox, "c(libc.syscall(425, 0, 0))") == errno.ENOSYS  # io_uring_setup
    keyctl = {"x86_64": 250, "aarch64": 219}[platform.machine()]
    assert errno_of(sandbox, f"c(libc.syscall({keyctl}, -1))") == errno.EPERM
    assert errno_of(sandbox, "socket.create_server(('127.0.0.1', 80))") == 0


def test_commands_cannot_touch_the_helper(sandbox):
    helper = "/run/agentbox/agentbox-guest"
    for pid in ("1", "os.getppid()"):
        assert errno_of(sandbox, f"c(libc.ptrace(0x4206, {pid}, 0, 0))") == errno.EPERM  # PTRACE_SEIZE
        assert errno_of(sandbox, f"open('/proc/%d/mem' % {pid})") == errno.EACCES
        assert errno_of(sandbox, f"os.readlink('/proc/%d/fd/1' % {pid})") == errno.EACCES
    assert errno_of(sandbox, f"os.unlink({helper!r})") == errno.EBUSY
    assert errno_of(sandbox, f"os.chmod({helper!r}, 0o777)") == errno.EROFS
    assert sandbox.exec("ls", "/proc/self/fd").stdout.split() == ["0", "1", "2", "3"]
    sandbox.sh("touch /tmp/same-box; kill -STOP 1; kill -KILL 1")
    sandbox.sh("rm /tmp/same-box")


def test_a_nested_user_namespace_unlocks_nothing(sandbox):
    assert sandbox.exec("unshare", "-Urm", "id", "-u").stdout == "0\n"
    sandbox.exec("unshare", "-Urm", "sh", "-c", "! mount -o remount,bind,rw /usr && ! umount /usr")


def test_files_of_root_alone_cannot_be_read(sandbox):
    assert Path("/etc/shadow").exists()
    sandbox.sh("test -e /etc/shadow && test ! -r /etc/shadow && test ! -O /usr/bin")
    with sandbox.popen("exec", "--", "sleep", "7001") as client:
        pid = wait_until(lambda: sleepers(7001))[0]
        status = dict(line.split(":\t") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        client.kill()
    assert "0" not in (status["Uid"] + " " + status["Gid"] + " " + status["Groups"]).split()
    wait_until(lambda: not sleepers(7001))


def test_status_counts_the_memory_of_the_boxs_processes(sandbox):
    script = "data = b'x' * (64 << 20); print(flush=True); input()"
    with sandbox.popen("exec", "--", PYTHON, "-c", script, stdin=PIPE, stdout=PIPE) as client:
        client.stdout.readline()
        status = sandbox.status()
        client.communicate(b"\n")
    assert 64 << 20 < status["memoryBytes"] < 128 << 20
    assert Path(f"/proc/{status['pid']}/comm").read_text() == "agentbox-guest\n"


def test_the_home_lasts_until_destroy_and_tmp_until_stop(owner):
    box = owner.project("bwrap", 'project.destPath = "/work/app";').up()
    box.exec("test", "-e", owner.root, check=1)
    box.sh("touch ~/kept /work/app/kept /tmp/lost; sleep 7002 & mkdir -m 0 ~/closed")
    assert box.status()["limits"] == "none" or Path("/run/systemd/system").exists()
    assert "no memory" in box.run("suspend", check=1).stderr
    box.run("stop")
    assert not sleepers(7002)
    box.sh("test -e ~/kept && test -e /work/app/kept && test ! -e /tmp/lost")
    disk = Path(box.status()["disk"])
    box.destroy()
    assert not disk.exists()
    box.up().sh("test ! -e ~/kept")


def test_a_box_outlives_its_daemon_but_not_its_state(owner):
    box = owner.project("bwrap").up()
    box.sh("sleep 7003 & touch /tmp/same-box")
    owner.kill_daemon()
    box.sh("test -e /tmp/same-box")
    folder = owner.state / "boxes" / box.status()["id"]
    owner.kill_daemon()
    shutil.rmtree(folder)
    owner.run("list")
    wait_until(lambda: not sleepers(7003))


def test_what_the_box_leaves_on_a_mount_point_cannot_redirect_it(owner):
    data, bait = owner.home / "data", owner.home / "bait"
    put(owner, data / "file", "shared\n")
    put(owner, bait / "only", "")
    box = owner.project("bwrap").up()
    box.sh(f"ln -s /oldroot{bait} ~/a; echo mine > ~/b")
    box.configure(
        "mounts = [ %s ];"
        % " ".join(f'{{ hostPath = "{data}"; dest = "/home/dev/{name}/data"; }}' for name in "ab")
    )
    assert box.up().sh("cat ~/a/data/file ~/b/data/file ~/b.displaced-*") == "shared\nshared\nmine\n"
    assert os.listdir(bait) == ["only"]


def test_snapshots_and_forks_hold_files_only(owner):
    box = owner.project("bwrap").up()
    box.sh("echo one > file; ln -s /etc ~/link; touch /tmp/lost ~/closed; chmod 0 ~/closed; sleep 7004 &")
    box.run("snapshot", "save", "first")
    box.sh("echo two > file")
    box.run("fork", "twin")
    box.run("snapshot", "restore", "first")
    assert box.sh("cat file; readlink ~/link; stat -c %a ~/closed; test ! -e /tmp/lost") == "one\n/etc\n0\n"
    assert box.sibling("twin").sh("cat file; echo three > file") == "two\n"
    assert box.sh("cat file") == "one\n" and not sleepers(7004)


def test_named_devices_are_passed_in(owner, sandbox):
    devices = [
        path for path in map(Path, ("/dev/net/tun", "/dev/fuse", "/dev/kmsg")) if path.is_char_device()
    ]
    if not devices:
        pytest.skip("this host has none of the devices to try")
    device, numbers = devices[0], devices[0].stat().st_rdev
    sandbox.exec("test", "-e", device, check=1)
    box = owner.project("bwrap", f'sandbox.devices = [ "{str(device)[:-1]}*" ];').up()
    assert (
        box.exec("stat", "-c", "%F %t:%T", device).stdout
        == f"character special file {os.major(numbers):x}:{os.minor(numbers):x}\n"
    )
    if not owner.user or device.stat().st_mode & stat.S_IWOTH:
        box.exec("test", "-w", device)
    box.exec("test", "-d", "/sys/class")
    for name, message in (("/dev/no-such-gpu", "no such device"), ("/dev/pts", "cannot pass in")):
        box.configure(f'sandbox.devices = [ "{name}" ];')
        assert message in box.run("up", check=1).stderr


def test_b2_a_host_without_user_namespaces_gets_the_cause_and_the_fix():
    """The daemon runs where the kernel allows no further user namespace."""
    with plain_host() as host:
        box = host.project("bwrap", allow=False)
        forbid = (
            'echo 1 > /proc/sys/user/max_user_namespaces; exec unshare --map-user=$0 --map-group=$1 "$2" list'
        )
        status = host.root.stat()
        host.command("unshare", "-Ur", "sh", "-c", forbid, status.st_uid, status.st_gid, host.program)
        failure = box.run("run", "--write", "--", "touch", "ran", check=125).stderr
        assert "user namespaces" in failure and "sysctl user.max_user_namespaces" in failure
        failure = box.run("run", "--", "echo", "ran", check=125)
        assert "sysctl user.max_user_namespaces" in failure.stderr and not failure.stdout
        assert not (box.path / "ran").exists() and not host.json("list")["boxes"]


def test_a_missing_bwrap_is_named():
    with Host() as host:
        host.run("list", env={"PATH": str(host.bin)})
        assert "bubblewrap" in host.run("run", "--", "true", check=125).stderr
