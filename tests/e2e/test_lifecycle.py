"""Starting, stopping, adopting and losing boxes."""
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from harness import Host, end_process, wait_until


def ssh(box, *command):
    config = box.host.root / "ssh_config"
    config.write_text(box.run("ssh-config").stdout)
    return box.host.command(
        "ssh", "-F", config, "-o", "BatchMode=yes", box.json("ssh-config")["host"], *command
    )


def boot_id(box):
    return box.sh("cat /proc/sys/kernel/random/boot_id /proc/uptime").split()


def test_a_life(project, backend):
    box = project(backend, files={"file": "content"}, name="a b,c'd\"e&f<g#é")
    assert box.status()["state"] == "stopped"
    assert box.sh("cat file; echo kept > ~/mine") == "content"
    status = box.status()
    assert {
        "name": "default",
        "project": str(box.path),
        "backend": backend,
        "state": "running",
        "configStale": False,
    }.items() <= status.items()
    assert {"accel", "sshPort", "disk"} <= status.keys()
    assert str(box.path) in box.run("list").stdout

    box.run("stop")
    box.run("stop")
    assert box.status()["state"] == "stopped"
    assert box.sh("cat ~/mine") == "kept\n"
    assert box.status()["sshPort"] == status["sshPort"]

    box.run("destroy")
    assert str(box.path) not in box.run("list").stdout
    assert not (box.host.state / "boxes" / status["id"]).exists()


def test_stop_is_a_clean_shutdown_and_a_changed_config_waits_for_up(project):
    box = project(config='environment.variables.WHICH = "old";').up()
    box.sh(
        "systemd-run --property ExecStop='/bin/sh -c \"echo clean >/var/tmp/stopped\"' sleep 600", root=True
    )
    box.configure('environment.variables.WHICH = "new"; vm.diskSize = 60000;')
    done = box.run("exec", "-c", "echo $WHICH")
    assert done.stdout == "old\n" and "agentbox up" in done.stderr and box.status()["configStale"]

    assert "restarts" in box.run("up").stderr
    assert box.sh("echo $WHICH; cat /var/tmp/stopped") == "new\nclean\n"
    assert int(box.sh("cat /sys/block/vda/size")) == 60000 * 2048
    assert "Booting" in box.run("logs").stdout
    assert box.run("up").stderr.count("\n") == 1


def test_openssh_gets_in_without_a_prompt(vm):
    done = ssh(vm, "id", "-un")
    assert (done.stdout, done.stderr) == ("dev\n", "")
    listeners = subprocess.run(
        ["ss", "-Hltn", f"sport = {vm.status()['sshPort']}"], capture_output=True, text=True
    )
    assert [line.split()[3].split(":")[0] for line in listeners.stdout.splitlines()] == ["127.0.0.1"]
    assert vm.sh("ls /sys/bus/virtio/drivers/virtio_net 2>/dev/null | grep -c virtio; true") == "0\n"


def test_projects_with_one_name_are_apart(project, shared_box):
    first, second = shared_box("bwrap"), project("bwrap", files={"README": "other\n"})
    assert first.path.name == second.path.name
    assert (first.sh("cat README"), second.sh("cat README")) == ("hello\n", "other\n")


def test_a_new_daemon_adopts_running_boxes(box):
    box.sh("sleep 604 >/dev/null 2>&1 & echo $! >/tmp/survivor")
    with box.popen(
        "exec",
        "-c",
        "echo $$; exec yes",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as client:
        attached = client.stdout.readline().strip()
        box.host.kill_daemon()
        assert "daemon went away" in client.communicate()[1] and client.returncode == 125
    assert box.status()["state"] == "running"
    box.sh("kill -0 $(cat /tmp/survivor)")
    wait_until(lambda: box.run("exec", "-c", f"kill -0 {attached}", check=False).returncode)
    box.run("daemon", "stop")
    box.sh("kill $(cat /tmp/survivor)")


def test_a_killed_helper_comes_back(vm):
    before = boot_id(vm)[0]
    done = vm.run(
        "exec", "--root", "-c", "kill -9 $(systemctl show -P MainPID agentbox-guest); sleep 60", check=125
    )
    assert "lost contact" in done.stderr
    assert boot_id(vm)[0] == before


def test_power_loss_and_a_taken_port(project):
    box = project().up()
    box.sh("echo safe > ~/file; sync")
    status, run_folder = box.status(), Path(box.host.json("daemon", "status")["run"])
    box.host.kill_daemon()
    end_process(status["pid"])
    with subprocess.Popen(["sleep", "600"]) as bystander, socket.create_server(
        ("127.0.0.1", status["sshPort"])
    ):
        try:
            (run_folder / f"{status['id']}.pid").write_text(f"{bystander.pid}\n")
            assert box.status()["state"] == "stopped"
            assert f"another program has SSH port {status['sshPort']}" in box.run("up").stderr
            assert ssh(box, "cat file").stdout == "safe\n"
            assert bystander.poll() is None
        finally:
            bystander.kill()

    box.run("exec", "--root", "--", "systemctl", "poweroff", check=False)
    wait_until(lambda: box.status()["state"] == "stopped")


def test_a_forced_stop_cuts_a_slow_one_short(project):
    box = project()
    box.sh(
        "systemd-run --property ExecStop='/bin/sleep 600' --property TimeoutStopSec=600 sleep 600", root=True
    )
    with box.popen("stop", stderr=subprocess.PIPE, text=True) as slow:
        assert "Shutting down" in slow.stderr.readline()
        box.run("stop", "--force")
        assert "did not shut down in time" not in slow.stderr.read()


def test_a_new_daemon_finishes_a_shutdown(project):
    box = project()
    box.sh(
        "systemd-run --property ExecStop='/bin/sh -c \"sleep 2; echo clean >/var/tmp/stopped\"' sleep 600",
        root=True,
    )
    status, run_folder = box.status(), Path(box.host.json("daemon", "status")["run"])
    with box.popen("stop", stderr=subprocess.DEVNULL):
        wait_until((run_folder / f"{status['id']}.leaving").exists)
        box.host.kill_daemon()
    assert box.sh("cat /var/tmp/stopped") == "clean\n" and box.status()["pid"] != status["pid"]


def test_deleted_state_long_paths_and_a_failed_boot():
    """One host for four stories, because each new state folder costs a cold boot."""
    with Host() as host:
        host.state = host.root / ('deep, 50% "odd"/' + "long" * 50) / "agentbox"
        host.env["XDG_STATE_HOME"] = str(host.state.parent)
        box = host.project().up()
        assert ssh(box, "echo", "in").stdout == "in\n"
        status = box.status()

        host.kill_daemon()
        shutil.rmtree(host.state / "boxes")
        box.run("up")
        assert (
            not Path(f"/proc/{status['pid']}/cmdline").exists()
            or not Path(f"/proc/{status['pid']}/cmdline").read_bytes()
        )
        assert box.status()["id"] != status["id"]

        box.sh("echo kept > ~/file; sync")
        run_folder = host.json("daemon", "status")["run"]
        host.kill_daemon()
        shutil.rmtree(run_folder)
        assert box.sh("cat ~/file") == "kept\n" and len(host.processes_named("qemu-system")) == 1

        box.sh("rm /usr/lib/systemd/systemd; sync", root=True)
        box.run("stop", "--force")
        failure = box.run("up", check=1, timeout=120).stderr
        assert "the console's last lines" in failure and "panic" in failure
        assert box.status()["state"] == "failed"


@pytest.mark.parametrize("damage", [b"", b'{"version": 1, "na', b"[]"])
def test_a_damaged_record_is_set_aside_and_reported(own_host, damage):
    box = own_host.project("bwrap").up()
    folder = own_host.state / "boxes" / box.status()["id"]
    box.run("stop")
    box.run("daemon", "stop")
    whole = (folder / "box.json").read_bytes()
    (folder / "box.json").write_bytes(damage)
    assert "box.json.damaged" in box.run("list").stderr
    assert "box.json.damaged" in box.run("gc", check=1).stderr
    assert (folder / "box.json.damaged").read_bytes() == damage

    os.rename(folder / "box.json.damaged", folder / "box.json")
    (folder / "box.json").write_bytes(json.dumps(json.loads(whole) | {"version": 99}).encode())
    box.run("daemon", "stop")
    assert "later release" in box.run("list").stderr
    (folder / "box.json").write_bytes(whole)
    box.run("daemon", "stop")
    assert box.status()["id"] == folder.name


def test_commands_wait_for_the_hooks(project):
    box = project("bwrap", 'hooks.postCreate = "echo begun; sleep 1; touch ~/made; exit 3";')
    with box.popen("up", stderr=subprocess.DEVNULL):
        wait_until(lambda: "begun" in box.run("logs", check=False).stdout)
        assert "set-up failed" in box.run("exec", "-c", "ls ~/made").stderr


def test_stop_lets_a_sandboxs_programs_finish(project):
    box = project("bwrap")
    server = "trap 'echo clean > ~/ended; exit' TERM; : > ~/begun; sleep 600 & wait"
    box.sh(f"({server}) >/dev/null 2>&1 & until test -e ~/begun; do sleep 0.01; done")
    box.run("stop")
    assert box.sh("cat ~/ended; head -c 3M /dev/urandom > ~/big") == "clean\n"
    listed = next(each for each in box.json("list")["boxes"] if each["project"] == str(box.path))
    assert 3 << 20 < listed["diskBytes"] < 5 << 20
    box.run("snapshot", "save", "copy")
    listed = next(each for each in box.json("list")["boxes"] if each["project"] == str(box.path))
    assert 6 << 20 < listed["diskBytes"] < 9 << 20
    with box.popen("logs", "-f", stdout=subprocess.PIPE) as follower:
        follower.stdout.readline()
        box.run("destroy")
        assert follower.wait(60) == 0
    wait_until(lambda: not os.listdir(box.host.state / "trash"))
