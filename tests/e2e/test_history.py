from harness import wait_until


def last(box):
    return box.json("history", "--last", "1")["entries"][0]


def test_history_tells_how_each_command_ended(box):
    box.run("exec", "-e", "TOKEN=hunter2", "--", "sh", "-c", "exit 3", check=3)
    entry = last(box)
    assert (entry["command"], entry["state"], entry["exitCode"]) == ("sh -c 'exit 3'", "exited", 3)
    assert (entry["user"], entry["cwd"]) == ("dev", "/home/dev/project")
    assert "hunter2" not in str(entry)

    box.run("exec", "--timeout", "0.1", "--", "sleep", "60", check=124)
    assert last(box)["state"] == "timed out"

    with box.popen("exec", "--", "sleep", "61") as client:
        wait_until(lambda: last(box)["state"] == "running")
        client.kill()
    wait_until(lambda: last(box)["state"] == "cancelled")

    box.run("exec", "--detach", "-c", "exit 4")
    wait_until(lambda: last(box).get("exitCode") == 4)

    box.rpc("fs.write", path="/tmp/\x1b[2Jnote", content="")
    box.rpc("fs.read", path="/tmp/\x1b[2Jnote")
    table = box.run("history", "-n", "2").stdout.splitlines()
    assert len(table) == 3 and "exit 4 (job " in table[1] and table[2].endswith("(write) /tmp/\\x1b[2Jnote")


def test_history_is_bounded_and_survives_a_crash(own_host):
    box = own_host.project("bwrap").up()
    with box.popen("exec", "--", "sleep", "60"):
        wait_until(lambda: box.json("history")["entries"])
        own_host.kill_daemon()
    (log,) = own_host.state.glob("**/history")
    with log.open("a") as torn:
        torn.write('{"version":1,"id":"to')
    box.exec("true")
    assert [entry["state"] for entry in box.json("history")["entries"]] == ["lost", "exited"]

    with log.open("a") as full:
        full.write("\n" * (2 << 20))
    box.sh(": " + "x" * 50000)
    assert log.stat().st_size < 1000
    assert "bytes cut" in last(box)["command"] and last(box)["exitCode"] == 0
