"""A guest that turns on the daemon, or on itself."""
import time

import pytest
from harness import wait_until

# Takes the helper's place on the port, and answers each greeting with another kind of abuse.
IMPOSTOR = r"""
use Fcntl;
select(undef, undef, undef, 0.05) until sysopen($port, (glob "/dev/vport*")[0], O_RDWR);
$magic = "\x89agentbox-link\r\n";
sub put { my $bytes = shift; substr($bytes, 0, syswrite($port, $bytes) || 0) = "" while length $bytes }
sub frame { my ($id, $type, $body) = @_; pack("VVVVa*V", $tag, $id, length $body, $type, $body, $tag) }
$dial = '{"op":"tcp","host":"\u001b[2J.test","port":1}';
@abuses = (
    sub { put frame(2 * $_, 1, $dial) . frame(2 * $_, 6, "x" x 60000) for 1 .. 700 },
    sub { put frame(2 * $_, 1, '{"a":[' . "{}," x 20000 . '{}]}') for 1 .. 100 },
    sub { put frame(0, 4, "[" x 65536) for 1 .. 40 },
    sub { put frame(1, 6, "x" x 65536) . frame(1, 8, "\xff" x 4) for 1 .. 10 },
    sub { put frame(2 * $_ - 1, 3, '{"error":"\u001b]0;owned\u0007"}') for 1 .. 20 },
    sub { put pack("VVVV", $tag, 1, 0xffffffff, 6) },
);
put "\0" x 70000 . $magic . pack("VV", 1, 0);
while (1) {
    sysread($port, $seen, 65536, length $seen) or select(undef, undef, undef, 0.05);
    next unless $seen =~ s/.*\Q$magic\E.{4}(.{4})//s;
    $tag = unpack("V", $1);
    put $magic . pack("VV", 1, $tag);
    $abuses[$round++ % @abuses]->();
    put "\0" x 70000;
}
"""


def test_a_guest_that_loses_its_bulk_disk_goes_on_without(project):
    box, data = project(), bytes(4 << 20)
    box.sh("echo 1 >/sys/bus/pci/devices/0000:00:09.0/remove", root=True)
    assert b"lost contact" in box.exec("wc", "-c", input=data, text=False, check=125).stderr
    assert box.exec("cat", input=data, text=False).stdout == data


def test_a_lying_helper_harms_only_its_own_box(project, shared_box):
    other, box = shared_box("bwrap"), project(files={"file": "mine\n"})
    box.sh("cat > /tmp/impostor.pl", input=IMPOSTOR)
    box.run("snapshot", "save", "honest")
    daemon = box.host.daemon_pid()
    before = box.host.resident()
    box.run(
        "exec",
        "--root",
        "-c",
        r"printf '\033[2Jconsole\a\n' >/dev/console; "
        "systemd-run sh -c 'systemctl stop agentbox-guest; perl /tmp/impostor.pl'",
    )
    wait_until(lambda: box.rpc("status")["state"] == "failed", 120)
    for _ in range(5):
        assert other.sh("cat README") == "hello\n"
        time.sleep(0.2)
    assert box.host.daemon_pid() == daemon and box.host.resident() - before < 400 << 20
    for words in (["status"], ["list"], ["logs"], ["net", "log"]):
        done = box.run(*words, check=False)
        assert not set(done.stdout + done.stderr) & {"\x1b", "\x07"}
    assert (box.path / "file").read_text() == "mine\n"

    box.run("snapshot", "restore", "honest")
    assert box.sh("cat file") == "mine\n"


def test_exhausted_memory_kills_the_hog_and_not_the_helper(project):
    box = project()
    assert box.sh("tail /dev/zero; echo survived", timeout=300) == "survived\n"


# Neither can be killed by the kernel: the first replaces its dead, and the second is a file.
WRECKS = {
    "fork bomb": "perl -e 'fork while 1'",
    "full memory": "sh -c 'mount -t ramfs none /mnt && cat /dev/zero >/mnt/ballast'",
}


@pytest.mark.parametrize(
    "wreck, way_out",
    [
        pytest.param(wreck, way_out, marks=[] if way_out.startswith("snapshot") else [pytest.mark.slow])
        for wreck in WRECKS
        for way_out in ["snapshot restore calm", "stop", "restart"]
    ],
)
def test_a_wrecked_guest_can_be_left(project, shared_box, wreck, way_out):
    box = project()
    box.sh("echo kept > ~/file")
    box.run("snapshot", "save", "calm")
    box.sh(f"setsid {WRECKS[wreck]} >/dev/null 2>&1 &", root=True)
    wait_until(lambda: not 0 < box.rpc("status")["memoryBytes"] < 950 << 20, 300, "a full guest")
    assert shared_box("bwrap").sh("cat README") == "hello\n"
    box.run(*way_out.split(), timeout=300)
    assert box.sh("cat ~/file; pgrep -c perl; ls /mnt; true") == "kept\n0\n"
