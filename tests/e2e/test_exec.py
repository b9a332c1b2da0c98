"""`exec` and `shell`, on both backends."""
import base64
import fcntl
import hashlib
import os
import pty
import select
import signal
import struct
import subprocess
import termios
import threading
import time
from subprocess import DEVNULL, PIPE

import pytest
from harness import RpcError, wait_until


def running(box, marker):
    """Whether a process in the box has this last argument."""
    return marker in box.sh("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n'; true").split("\n")


def test_argv_is_kept_exactly(box):
    assert box.exec("printf", "[%s]", "a b", "", "$HOME", "*").stdout == "[a b][][$HOME][*]"
    odd = ["line\nbreak", "tab\t\"'\\", "é☃", "\udcff\udcfe", "--help", "x" * 100_000]
    assert box.exec("printf", "%s|", *odd).stdout == "|".join(odd) + "|"


def test_exit_statuses(box):
    box.exec("false", check=1)
    box.run("exec", "-c", "kill -9 $$", check=137)
    box.run("exec", "-c", "exit 255", check=255)
    assert "no-such-program: command not found" in box.exec("no-such-program", check=127).stderr
    assert "Permission denied" in box.exec("./README", check=126).stderr
    assert "/nowhere" in box.run("exec", "--cwd", "/nowhere", "--", "true", check=125).stderr


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["--timeout", "soon", "--", "true"],
        ["--timeout", "0", "--", "true"],
        ["-e", "=x", "--", "true"],
        ["-c", "true", "--", "true"],
        ["--nonsense"],
    ],
)
def test_bad_usage_is_our_own_failure(vm, words):
    assert "agentbox exec --help" in vm.run("exec", *words, check=125).stderr


def test_streams_stay_apart_and_binary(box):
    data = bytes(range(256)) * 1000
    done = box.run("exec", "-c", "cat; printf 'e\\0r' >/dev/stderr", input=data, text=False)
    assert (done.stdout, done.stderr) == (data, b"e\0r")


def test_folder_and_environment(box):
    root = box.sh("pwd").strip()
    assert box.sh("pwd", cwd=box.path / "sub") == root + "/sub\n"
    assert box.run("exec", "--cwd", "..", "pwd", cwd=box.path / "sub").stdout == root + "\n"
    done = box.run(
        "exec", "-e", "A=1 = 2", "-e", "MINE", "-c", 'echo "$A|$MINE|$LEAK"', env={"MINE": "m", "LEAK": "x"}
    )
    assert done.stdout == "1 = 2|m|\n"


def test_login_environment_follows_the_profile(vm):
    assert vm.sh("echo $USER $HOME") == "dev /home/dev\n"
    assert vm.sh("id -u", root=True) == "0\n"
    vm.sh("cp ~/.profile /tmp/profile; echo 'echo noise; export FROM_PROFILE=yes' >> ~/.profile")
    assert vm.exec("printenv", "FROM_PROFILE").stdout == "yes\n"
    vm.sh("mkdir -p ~/.local/bin; ln -s /bin/echo ~/.local/bin/mine")
    assert vm.exec("mine", "found").stdout == "found\n"
    vm.sh("echo exit >> ~/.profile")
    assert vm.sh("mv /tmp/profile ~/.profile; echo mended") == "mended\n"


def test_a_timeout_spares_what_the_profile_started(project):
    box = project("bwrap")
    box.sh("echo 'sleep 7708 >/dev/null 2>&1 &' | tee -a ~/.bash_profile >>~/.profile")
    box.run("exec", "--timeout", "0.5", "--", "sleep", "60", check=124)
    assert running(box, "7708")


def test_returns_while_a_child_lives_on(box):
    assert box.sh("(sleep 1; echo late; exec sleep 601) & echo hi", timeout=30) == "hi\n"
    wait_until(lambda: running(box, "601"))


def test_returns_with_stdin_open_and_a_noisy_child(box):
    with box.popen("exec", "-c", "timeout 2 yes & exit 3", stdin=PIPE, stdout=DEVNULL) as client:
        assert client.wait(30) == 3


def test_timeout_ends_the_whole_tree(box):
    script = "trap '' TERM; (setsid sleep 602 &); sh -c 'sleep 602; true' & echo begun; wait"
    done = box.run("exec", "--timeout", "1", "-c", script, check=124)
    assert done.stdout == "begun\n" and "ran out of time" in done.stderr
    assert not running(box, "602")


def test_a_command_inherits_nothing_from_the_last(box):
    state = "ls /proc/$$/fd; grep ^Sig[BI] /proc/self/status; cat /proc/self/oom_score_adj; umask; echo $A"
    first = box.sh(state)
    box.run("exec", "-e", "A=1", "-c", "umask 77; exec 9</dev/null")
    assert box.sh(state) == first
    box.sh("sleep 7707 >/dev/null 2>&1 &")
    box.run("exec", "--timeout", "0.2", "--", "sleep", "60", check=124)
    assert running(box, "7707")


@pytest.mark.parametrize("name", ["STOP", "TERM", "KILL"])
def test_a_signal_to_the_waiting_supervisor_harms_no_command(box, name):
    with box.popen("exec", *["--root"] * (box.backend == "vm"), "--", "sh", stdin=PIPE, stdout=PIPE) as other:
        other.stdin.write(b"echo\n")
        other.stdin.flush()
        other.stdout.readline()
        supervisor = int(box.sh("echo $PPID"))
        assert int(box.sh("echo $PPID")) == supervisor
        other.stdin.write(f"kill -{name} {supervisor}; sleep 0.2; echo $?\n".encode())
        other.stdin.flush()
        assert other.stdout.readline() == b"0\n"
        assert box.sh("echo fine") == "fine\n"


def test_a_slow_reader_gets_every_byte_and_stalls_nobody(box):
    block, count = os.urandom(1 << 20), 1024
    sent, received = hashlib.md5(), hashlib.md5()
    with box.popen("exec", "--", "cat", stdin=PIPE, stdout=PIPE) as client:

        def feed():
            for i in range(count):
                chunk = i.to_bytes(4, "big") + block[4:]
                sent.update(chunk)
                client.stdin.write(chunk)
            client.stdin.close()

        feeder = threading.Thread(target=feed)
        before = box.host.resident()
        feeder.start()
        time.sleep(2)
        assert feeder.is_alive() and box.host.resident() - before < 32 << 20
        assert box.sh("echo still here", timeout=30) == "still here\n"
        while chunk := client.stdout.read(1 << 20):
            received.update(chunk)
        feeder.join()
    assert client.returncode == 0 and received.digest() == sent.digest()


def test_a_blocked_stdout_does_not_hold_back_stderr(box):
    with box.popen(
        "exec", "-c", "yes & sleep 1; echo through >&2; wait", stdin=DEVNULL, stdout=PIPE, stderr=PIPE
    ) as client:
        assert client.stderr.readline() == b"through\n"
        client.kill()


def test_a_closed_pipe_ends_the_command(box):
    with box.popen("exec", "--", "yes", stdin=DEVNULL, stdout=PIPE) as client:
        assert client.stdout.readline() == b"y\n"
        client.stdout.close()
        assert client.wait(30) == 128 + signal.SIGPIPE


def test_lost_output_is_an_error(box):
    with open("/dev/full", "wb") as full:
        assert "No space left" in box.exec("echo", "hi", stdout=full, check=125).stderr


def test_a_killed_client_ends_the_command(box):
    with box.popen("exec", "-c", "setsid sleep 603 & echo begun; wait", stdin=DEVNULL, stdout=PIPE) as client:
        client.stdout.readline()
        wait_until(lambda: running(box, "603"))
        client.kill()
    wait_until(lambda: not running(box, "603"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_reach_the_command(box, number):
    script = f"trap 'echo caught; exit 7' {number.value}; echo begun; while :; do sleep 0.1; done"
    with box.popen("exec", "-c", script, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL) as client:
        client.stdout.readline()
        client.send_signal(number)
        assert (client.stdout.read(), client.wait()) == (b"caught\n", 7)


def test_shell_passes_ctrl_c_and_resizes_and_restores_the_terminal(box):
    master, slave = pty.openpty()
    before = termios.tcgetattr(slave)

    def resize(rows, columns):
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def converse(line, expected):
        os.write(master, line)
        seen = b""
        while expected not in seen:
            assert select.select([master], [], [], 60)[0], seen
            seen += os.read(master, 4096)

    resize(30, 100)
    with box.popen(
        "shell",
        stdin=slave,
        stdout=slave,
        stderr=slave,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as client:
        try:
            wait_until(lambda: termios.tcgetattr(slave) != before)
            converse(b"stty size\n", b"30 100")
            resize(40, 120)
            converse(b"until [ \"$(stty size)\" != '30 100' ]; do sleep 0.1; done; stty size\n", b"40 120")
            converse(b"sh -c 'echo go$((1 + 1)); exec sleep 600'\n", b"go2")
            converse(b"\x03", b"^C")
            converse(b"echo status=$?\n", b"status=130")
            os.write(master, b"exit 5\n")
            assert client.wait(30) == 5
        finally:
            client.kill()
    assert termios.tcgetattr(slave) == before
    os.close(master)
    os.close(slave)


def test_ctrl_c_ends_a_script_of_commands(shared_box):
    box = shared_box("bwrap")
    master, slave = pty.openpty()
    script = "agentbox exec -c 'echo begun; exec sleep 600' </dev/null; echo went on"
    options = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    with box.host.popen(["bash", "-c", script], cwd=box.path, stdin=slave, stdout=PIPE, **options) as shell:
        shell.stdout.readline()
        os.write(master, b"\x03")
        assert shell.stdout.read() == b""
    os.close(master)
    os.close(slave)


def test_a_terminal_on_request_only(box):
    box.run("exec", "-c", "test -t 1", check=1)
    assert box.run("exec", "-t", "-c", "test -t 0 && seq 20000 | tail -n 20000").stdout.split()[-1] == "20000"
    assert box.run("exec", "-t", "--", "wc", "-c", input="abc").stdout.split()[-1].endswith("3")
    assert box.run("shell", input="echo $((6 * 7))\n").stdout == "42\n"


def test_captured_output_is_bounded_and_valid(box):
    result = box.rpc("exec", command="echo first; head -c 1000000 /dev/urandom; echo last", maxOutput=1000)
    assert result["truncated"] and result["stdoutBytes"] == 1000011
    assert result["stdout"].startswith("first\n") and result["stdout"].endswith("last\n")
    assert "999011 bytes cut" in result["stdout"]
    data = base64.b64encode(os.urandom(3000)).decode()
    assert box.rpc("exec", argv=["cat"], stdin=data, encoding="base64")["stdout"] == data
    done = box.run("exec", "--json", "-c", "cat; exit 4", input="in", check=4)
    assert '"stdout": "in"' in done.stdout


def test_a_mistyped_box_is_not_made(vm):
    with pytest.raises(RpcError) as raised:
        vm.sibling("tpyo").rpc("exec", argv=["true"])
    assert raised.value.kind == "no-box"


def test_a_shell_loop_can_pipe_through_it(box):
    line = subprocess.list2cmdline(box.argv("exec", "--", "yes")) + " | head -1"
    assert box.host.command("sh", "-c", line, cwd=box.path, timeout=30).stdout == "y\n"
