import os
import pty
import signal
import socketserver
import subprocess

import pytest

from harness import wait_until
from netlab import relay


def ssh(vm, *words, **options):
    return vm.run("exec", "--ssh", *words, **options)


@pytest.fixture
def agent(lab, tmp_path):
    """The variables of a running ssh-agent, whose key is tmp_path/key."""
    env = {"SSH_AUTH_SOCK": str(tmp_path / "agent")}
    with subprocess.Popen(["ssh-agent", "-D", "-a", tmp_path / "agent"], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            lab.command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key")
            lab.command("ssh-add", tmp_path / "key", env=env)
            yield env
        finally:
            process.terminate()


def test_a_login_takes_words_streams_and_status_as_exec_does(vm):
    script = 'printf "[%s]" "$@" "$A" "$PWD" "${SSH_CONNECTION:+ssh}" "$SSH_AUTH_SOCK" >&2; cat; exit 7'
    data = os.urandom(3 << 20)
    result = ssh(
        vm,
        "--cwd",
        "/tmp",
        "-e",
        "A=it's $x",
        "--",
        "sh",
        "-c",
        script,
        "sh",
        "a b",
        "",
        "$HOME",
        "*",
        input=data,
        text=False,
        check=7,
    )
    assert result.stderr == b"[a b][][$HOME][*][it's $x][/tmp][ssh][]" and result.stdout == data
    result = vm.rpc("exec", ssh=True, root=True, command="id -un; cat; exit 3", stdin="in")
    assert (result["stdout"], result["exitCode"]) == ("root\nin", 3)
    ssh(vm, "--", "no-such-program", check=127)


def test_signals_and_time_outs_end_the_command(vm):
    with vm.popen(
        "exec", "--ssh", "-c", "echo up; sleep 601", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) in (143, -signal.SIGTERM)
    ssh(vm, "--timeout", "4", "-c", "sleep 602 & sleep 603", check=124)
    wait_until(lambda: vm.sh("pgrep -fc '^sleep 60[123]'", check=False) == "0\n")


def test_a_terminal(vm):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb") as screen, vm.popen(
        "exec", "--ssh", "-t", "--", "tty", stdin=theirs, stdout=theirs
    ) as process:
        os.close(theirs)
        assert screen.readline().startswith(b"/dev/pts/") and process.wait(30) == 0


def test_n2_git_pushes_over_ssh_with_a_lent_agent(vm, lab, agent, tmp_path):
    """git.test is a server in the world that passes each connection on to the box's own sshd."""
    port = vm.status()["sshPort"]

    class Onward(socketserver.BaseRequestHandler):
        def handle(self):
            with lab.dial(port) as server:
                relay(self.request, server)

    lab.serve(Onward, 22)
    vm.sh("cat >>/run/agentbox/ssh/authorized_keys", root=True, input=(tmp_path / "key.pub").read_text())
    script = """export GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=accept-new'
        cd "$(mktemp -d)"; git init -q --bare remote; git clone -q "git.test:$PWD/remote" copy; cd copy
        git -c user.name=a -c user.email=a@a.invalid commit -q --allow-empty -m pushed
        git push -q origin HEAD
        git -C ../remote log --format=%s; ssh-add -D || echo "$SSH_AUTH_SOCK" """
    subject, socket = ssh(vm, "-A", "-c", script, env=agent).stdout.split()
    assert subject == "pushed"
    assert "ED25519" in lab.command("ssh-add", "-l", env=agent).stdout
    vm.sh(f"! SSH_AUTH_SOCK={socket} ssh-add -l")


def test_what_cannot_work_says_why(vm, lab_boxes):
    assert "ssh-agent" in ssh(vm, "-A", "--", "true", env={"SSH_AUTH_SOCK": "/absent"}, check=125).stderr
    assert "SSH" in ssh(lab_boxes("bwrap"), "--", "true", check=125).stderr
