"""Many commands and many boxes, and what happens past each limit. `pytest -s` shows the figures."""
import contextlib
import json
import os
import random
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import SANITIZED, RpcError, wait_until


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


@contextlib.contextmanager
def flat(host, what, slack=2 << 20):
    """Afterwards the daemon holds no more descriptors, and hardly more memory, than before."""
    pid = host.daemon_pid()
    open_before, memory_before = descriptors(pid), host.resident()
    yield
    wait_until(lambda: descriptors(pid) <= open_before, what=f"at most {open_before} descriptors")
    memory = host.resident()
    print(
        f"\n{what}: {open_before} -> {descriptors(pid)} descriptors, "
        f"{memory_before / 2**20:.1f} -> {memory / 2**20:.1f} MiB"
    )
    # A sanitizer keeps freed memory, and reports leaks itself when the daemon ends.
    assert host.daemon_pid() == pid and (SANITIZED or memory - memory_before < slack)


def helper_use(box):
    """The helper's descriptors and resident pages, and the processes in the box."""
    helper = "$(cut -d' ' -f4 /proc/$PPID/stat)"
    script = f"ls /proc/{helper}/fd | wc -l; cut -d' ' -f2 /proc/{helper}/statm; ls -d /proc/[0-9]* | wc -l"
    return [int(line) for line in box.sh(script, root=box.backend == "vm").split()]


@pytest.mark.parametrize("count", [300, pytest.param(100_000, marks=pytest.mark.slow)])
def test_execs_in_a_row(box, count):
    def run(numbers):
        for number in numbers:
            # The two ways in: a client that passes descriptors, and a plain request.
            if number % 10 == 0:
                assert box.exec("echo", number).stdout == f"{number}\n"
            else:
                assert box.rpc("exec", argv=["echo", str(number)])["stdout"] == f"{number}\n"

    run(range(50))
    before = helper_use(box)
    with flat(box.host, f"{count} execs on {box.backend}"):
        run(range(count))
    after = helper_use(box)
    assert after[0] <= before[0] and after[1] < before[1] + 256 and after[2] < before[2] + 20


def test_two_hundred_execs_at_once(box):
    box.sh("rm -rf /tmp/gate /tmp/in; mkdir /tmp/in; mkfifo /tmp/gate")
    script = "exec 3<>/tmp/gate; : >/tmp/in/$1; read -r _ <&3; echo $1"

    def burst():
        with ThreadPoolExecutor(200) as pool:
            calls = [
                pool.submit(box.rpc, "exec", argv=["sh", "-c", script, "sh", str(i)]) for i in range(200)
            ]
            wait_until(lambda: box.sh("ls /tmp/in | wc -l") == "200\n", 300)
            box.sh("rm /tmp/in/*; seq 200 >/tmp/gate")
            assert [call.result()["stdout"] for call in calls] == [f"{i}\n" for i in range(200)]

    burst()
    with flat(box.host, f"200 execs at once on {box.backend}", slack=4 << 20):
        burst()


@pytest.mark.parametrize("sandboxes, vms", [(10, 1), pytest.param(50, 6, marks=pytest.mark.slow)])
def test_many_boxes_together(host, project, vm, sandboxes, vms):
    light, heavy = project("bwrap", files={"file": "shared\n"}), project(files={"file": "shared\n"})
    boxes = [light.sibling(f"s{i}") for i in range(sandboxes)] + [heavy.sibling(f"v{i}") for i in range(vms)]

    def work(box):
        for turn in range(10):
            assert (
                box.sh(f"echo {box.name} >> file; wc -l < file; tail -n 1 file")
                == f"{turn + 2}\n{box.name}\n"
            )

    def life():
        with ThreadPoolExecutor(len(boxes)) as pool:
            list(pool.map(lambda box: box.up(), boxes))
            list(pool.map(work, boxes))
            print(f"\n{len(boxes)} boxes running: {host.resident() / 2**20:.1f} MiB")
            assert {box.rpc("status")["state"] for box in boxes} == {"running"}
            list(pool.map(lambda box: box.run("destroy", "--force"), boxes))

    life()
    # Where libvirt runs in the daemon, its threads' heaps take a few rounds to reach their size.
    with flat(host, f"{sandboxes} sandboxes and {vms} VMs, made, used and destroyed", slack=8 << 20):
        life()


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 16384:
        pytest.skip(f"a process may open only {hard} files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_clients_past_the_limit_are_turned_away(own_host, many_descriptors):
    with contextlib.ExitStack() as held:
        for _ in range(2048):
            held.enter_context(own_host.connect())
        assert "limit of 2048 clients" in own_host.run("list", check=1).stderr
    wait_until(lambda: own_host.run("list", check=False).returncode == 0)


def test_commands_past_the_limit_are_refused(project, many_descriptors):
    box = project("bwrap").up()
    params = {"project": str(box.path), "argv": ["sleep", "600"]}
    with box.host.connect() as connection, connection.makefile() as lines:
        for number in range(1025):
            request = {"jsonrpc": "2.0", "id": number, "method": "exec", "params": params}
            connection.sendall(json.dumps(request).encode() + b"\n")
        answer = json.loads(lines.readline())
        assert answer["id"] == 1024 and "1024 requests at once" in answer["error"]["message"]
        refusal = wait_until(lambda: box.exec("true", check=False).stderr)
        assert "1024" in refusal and "at once" in refusal
        assert box.status()["state"] == "running"
    wait_until(lambda: box.exec("true", check=False).returncode == 0)


def test_oversized_commands_are_refused(shared_box):
    box = shared_box("bwrap")
    with pytest.raises(RpcError, match="limit"):
        box.rpc("exec", argv=["echo", "x" * (9 << 20)])
    result = box.rpc("exec", argv=["echo", "x" * (1 << 20)])
    assert result["exitCode"] == 126 and "too long" in result["stderr"]
    done = box.run("exec", "--timeout", "1e9", "--", "true", check=125, stdin=subprocess.DEVNULL)
    assert "at most" in done.stderr


def test_commands_beside_every_change_of_state(own_host):
    """Any of them may fail, but none may hang or take the daemon with it."""
    box = own_host.project("bwrap", files={f"d/f{i}": "a\n" for i in range(100)}, git=True).up()
    box.run("snapshot", "save", "s")
    daemon = own_host.daemon_pid()
    uses = [
        "exec true",
        "exec touch new",
        "diff",
        "push",
        "status",
        "list",
        "ps",
        "net allow a.test",
        "history",
    ]
    changes = [
        "snapshot restore s",
        "snapshot restore --force s",
        "restart",
        "stop",
        "stop --force",
        "fork k",
        "--box k destroy --force",
        "--box k exec true",
        "up",
        "snapshot save t",
        "snapshot rm t",
    ]

    def work(number):
        chance = random.Random(number)
        for turn in range(30 if number < 2 else 80):
            box.write(f"d/f{number}", f"{turn}\n")
            box.run(*chance.choice(changes if number < 2 else uses).split(), check=False, timeout=120)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert own_host.daemon_pid() == daemon
    box.run("push", "--force")
    assert box.sh("cat d/f5") == "79\n"
