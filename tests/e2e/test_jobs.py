"""Detached jobs."""
import json
import subprocess

import pytest
from harness import RpcError, wait_until

MIB = 1 << 20


def start(box, text, *options):
    return box.run("exec", "--detach", *options, "-c", text).stdout.strip()


def job(box, name):
    return next(item for item in box.json("ps")["jobs"] if item["job"] == name)


def await_output(box, name, text):
    wait_until(lambda: text in box.run("logs", name).stdout, what=f"{text!r} in the log")


def test_a_job_keeps_its_status_and_exact_output(box):
    script = r'printf "$WORD\377\0"; echo " in ${PWD##*/}" >&2; exit 3'
    name = start(box, script, "-e", "WORD=out", "--cwd", "sub")
    assert box.run("logs", name, "-f", text=False).stdout == b"out\xff\0 in sub\n"
    assert (job(box, name)["state"], job(box, name)["exitCode"]) == ("exited", 3)
    assert box.json("logs", name)["text"] == "out\ufffd\0 in sub\n"
    row = next(line for line in box.run("ps").stdout.splitlines() if line.split()[0] == name)
    assert "exited 3" in row and "printf" in row


def test_follow_shows_output_as_it_comes(box):
    name = start(box, "trap 'echo reloaded; exit 0' HUP; echo first; sleep 600 & wait")
    with box.popen("logs", name, "-f", stdout=subprocess.PIPE) as follower:
        assert follower.stdout.readline() == b"first\n"
        assert job(box, name)["state"] == "running"
        box.run("kill", "-s", "sighup", name)
        assert follower.stdout.read() == b"reloaded\n"
    assert follower.returncode == 0


def test_following_over_rpc_keeps_split_characters_whole(box):
    name = start(box, r"printf 'a\303'; sleep 1; printf '\251'")
    params = {"project": str(box.path), "job": name, "follow": True}
    with box.host.connect() as connection, connection.makefile("rb") as lines:
        request = {"jsonrpc": "2.0", "id": 1, "method": "job.logs", "params": params}
        connection.sendall(json.dumps(request).encode() + b"\n")
        text = ""
        while "method" in (message := json.loads(lines.readline())):
            text += message["params"]["text"]
    assert (text, message["result"]["exitCode"]) == ("aé", 0)


def test_kill_ends_the_whole_tree(box):
    name = start(box, "trap '' TERM; setsid sleep 601 & echo $! $$; wait")
    await_output(box, name, "\n")
    assert box.json("kill", name)["state"] == "exited"
    for pid in box.run("logs", name).stdout.split():
        box.exec("test", "-e", f"/proc/{pid}", check=1)
    assert box.json("kill", name)["exitCode"] == 143


def test_timeout_and_missing_program(box):
    slow = start(box, "sleep 600", "--timeout", "0.2")
    missing = box.run("exec", "--detach", "--", "no-such-program").stdout.strip()
    assert "command not found" in box.run("logs", missing, "-f").stdout
    box.run("logs", slow, "-f")
    assert (job(box, slow)["exitCode"], job(box, slow)["timedOut"]) == (124, True)
    assert job(box, missing)["exitCode"] == 127


def test_what_a_job_leaves_behind_can_still_write(box):
    name = start(box, "(sleep 1; echo late) & echo early")
    assert box.run("logs", name, "-f").stdout.startswith("early\n")
    await_output(box, name, "late")


def test_logs_are_bounded(box):
    name = start(box, f"head -c {13 * MIB} /dev/zero; echo end")
    wait_until(lambda: job(box, name)["state"] == "exited")
    shown = box.run("logs", name, text=False)
    assert shown.stdout == bytes(5 * MIB) + b"end\n"
    assert b"8.0 MiB of older output" in shown.stderr
    excerpt = box.rpc("job.logs", job=name, maxOutput=100)
    assert excerpt["droppedBytes"] == 8 * MIB and len(excerpt["text"]) < 300


def test_jobs_outlive_the_daemon(box):
    name = start(box, "trap 'echo survived; exit 7' USR1; echo ready; sleep 600 & wait")
    await_output(box, name, "ready")
    box.host.kill_daemon()
    assert job(box, name)["state"] == "running"
    box.run("kill", "--signal", "USR1", name)
    assert box.run("logs", name, "-f").stdout.endswith("survived\n")
    assert job(box, name)["exitCode"] == 7


def test_jobs_outlive_the_helper(vm):
    name = start(vm, "id -u; sleep 600", "--root")
    main_pid = "systemctl show --value -p MainPID agentbox-guest"
    helper = vm.sh(main_pid, root=True).strip()
    vm.sh(f"kill -9 {helper}", root=True, check=False)
    wait_until(lambda: vm.sh(main_pid, root=True, check=False).strip() not in ("", helper))
    assert job(vm, name)["state"] == "running"
    assert vm.json("kill", name)["exitCode"] == 143
    assert vm.run("logs", name).stdout == "0\n"


def test_limits_and_a_stop(project):
    box = project("bwrap").up()
    names = [box.rpc("exec", command="echo hello; exec sleep 600", detach=True)["job"] for _ in range(64)]
    with pytest.raises(RpcError, match="limit of 64 jobs"):
        box.rpc("exec", command="true", detach=True)
    await_output(box, names[-1], "hello")
    box.run("stop")
    assert box.json("ps")["jobs"] == [] and box.status()["state"] == "stopped"
    assert box.run("logs", names[-1], "-f").stdout == "hello\n"
    assert job(box, names[-1])["state"] != "running"
    assert start(box, "true") == "65"
    assert len(box.json("ps")["jobs"]) == 33


def test_bad_input(box):
    assert 'no job "9999"' in box.run("logs", "9999", check=1).stderr
    assert "not a job's number" in box.run("kill", "../1", check=1).stderr
    assert "no signal" in box.run("kill", "-s", "NOPE", "1", check=2).stderr
    assert "cannot enter" in box.run("exec", "--detach", "--cwd", "/nowhere", "--", "true", check=125).stderr
    with pytest.raises(RpcError, match="no terminal, input"):
        box.rpc("exec", command="cat", stdin="text", detach=True)
