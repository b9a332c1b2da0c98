"""The user service, under the real systemd and logind of a Debian box that has the .deb installed.

The boxes inside it are sandboxes. AGENTBOX_TEST_NESTED=1 adds VMs, which takes much longer.
"""
import json
import os
import platform
import shlex
import subprocess

import pytest
from debfile import deb, depends
from harness import CACHE, REPOSITORY, flake, wait_until

NESTED = os.environ.get("AGENTBOX_TEST_NESTED") == "1"
UNITS = ".config/systemd/user"


class Machine:
    """The outer box, seen as the machine of its user."""

    def __init__(self, box):
        self.box = box

    def sh(self, text, **options):
        login = "export XDG_RUNTIME_DIR=/run/user/1000 NIX_CONFIG='substituters ='; set -e; cd\n"
        return self.box.sh(login + text, **options).strip()

    def root(self, text, **options):
        return self.box.sh(text, root=True, **options).strip()

    def log_in(self):
        self.root("systemctl is-system-running --wait; systemctl start user@1000")

    def property(self, name):
        return self.sh(f"systemctl --user show --value -p {name} agentboxd.service")

    def daemon(self):
        return json.loads(self.sh("agentbox daemon status --json"))["pid"]

    def status(self, project):
        return json.loads(self.sh(f"agentbox -C {project} status --json"))

    def add_project(self, name, text):
        self.sh(
            f"mkdir -p {name}/.agentbox; cat >{name}/.agentbox/flake.nix; agentbox -C {name} allow",
            input=text,
        )

    def inside(self, project, text):
        return self.sh(f"agentbox -C {project} exec -c {shlex.quote(text)}")

    def journal(self, *matches):
        return self.root(shlex.join(["journalctl", "--merge", "-o", "cat", *matches]))

    def power_cycle(self):
        self.root("mkdir -p /var/log/journal; journalctl --flush; systemctl poweroff", check=False)
        wait_until(lambda: self.box.status()["state"] == "stopped", 200, "the shutdown")
        self.log_in()


@pytest.fixture(scope="module")
def machine(host):
    release = platform.freedesktop_os_release().get("VERSION_CODENAME")
    if release not in ("bookworm", "trixie"):
        pytest.skip("a .deb built here fits no Debian guest")
    # QEMU and libvirt's daemons take long to install, and only the nested VMs need them.
    names = [name for name in depends() if NESTED or name.startswith("lib") and "daemon" not in name]
    names += ["bubblewrap", "nix-bin", "dbus-user-session", "polkitd"]
    box = host.project(
        config=f"""debian.release = "{release}"; vm.memorySize = {2048 if NESTED else 1024};
                                  packages.extra = [ {" ".join(map(json.dumps, names))} ];"""
    )
    try:
        machine = Machine(box.up())
        box.run("cp", deb(), "box:/tmp/agentbox.deb")
        machine.root(f"dpkg {'' if NESTED else '--force-depends'} -i /tmp/agentbox.deb")
        machine.log_in()
        machine.add_project("sandbox", flake("bwrap", "vm.memorySize = 300;"))
        yield machine
    finally:
        box.destroy()


@pytest.fixture
def service(machine):
    """The machine, with the service running."""
    machine.sh(f"test -e {UNITS}/agentboxd.service || agentbox service install; agentbox list")
    return machine


def mark(machine, project):
    """Starts a process in a box, and returns a test of whether it still runs."""
    pid = machine.inside(project, "setsid sleep 9999 </dev/null >/dev/null 2>&1 & echo $!")
    return lambda: machine.inside(project, f"cat /proc/{pid}/comm || true") == "sleep"


def test_without_a_manager_nothing_is_installed(own_host):
    daemon = own_host.daemon_pid()
    absent = {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={own_host.root}/absent"}
    assert "no systemd user manager" in own_host.run("service", "install", env=absent, check=1).stderr
    assert not (own_host.home / UNITS).exists() and own_host.daemon_pid() == daemon
    assert "nothing" in own_host.run("service", "uninstall", env=absent).stderr


@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_the_users_own_unit_is_left_alone(own_host, command):
    unit = own_host.home / UNITS / "agentboxd.service"
    unit.parent.mkdir(parents=True)
    unit.write_text("[Service]\n")
    assert str(unit) in own_host.run("service", command, check=1).stderr
    assert unit.read_text() == "[Service]\n"


@pytest.mark.slow
def test_the_deb_brings_sound_units_and_the_account(machine):
    assert machine.sh("id -u libvirt-qemu") == "64055"
    assert machine.sh("systemd-analyze --user --man=no verify /usr/lib/systemd/user/agentboxd.* 2>&1") == ""


@pytest.mark.slow
def test_install_takes_over_and_uninstall_hands_back(machine):
    machine.sh("agentbox service uninstall")
    alive, first = mark(machine, "sandbox"), machine.daemon()
    path = '/odd "é" 100%h $HOME\\n\nx:/usr/bin:/bin'
    machine.sh(f"PATH={shlex.quote(path)} agentbox service install")
    second = machine.daemon()
    assert first != second == int(machine.property("MainPID"))
    assert f"PATH={path}" in machine.sh(f"cat /proc/{second}/environ").split("\0")
    assert alive()

    machine.sh("agentbox service install")
    assert machine.daemon() == int(machine.property("MainPID"))
    machine.sh("agentbox service uninstall")
    assert machine.sh(f"find {UNITS} -name 'agentboxd*'") == ""
    assert alive() and machine.property("ActiveState") == "inactive"


@pytest.mark.slow
def test_a_service_that_cannot_start_is_taken_back(machine):
    machine.sh("agentbox service uninstall; agentbox daemon stop")
    said = machine.sh("! XDG_STATE_HOME=/dev/null agentbox service install 2>&1")
    assert "not installed" in said and machine.sh(f"find {UNITS} -name 'agentboxd*'") == ""
    assert machine.status("sandbox")["backend"] == "bwrap"


@pytest.mark.slow
def test_the_socket_starts_the_service(service):
    service.sh("agentbox daemon stop")
    wait_until(lambda: service.property("ActiveState") == "inactive")
    assert service.daemon() == int(service.property("MainPID"))
    assert service.property("ActiveState") == "active"
    assert service.sh("stat -c %a $XDG_RUNTIME_DIR/agentbox/{,agentboxd.sock}").split() == ["700", "600"]


@pytest.mark.slow
def test_a_box_has_its_own_scope_and_outlives_the_service(service):
    service.sh("agentbox -C sandbox stop; agentbox -C sandbox up")
    alive = mark(service, "sandbox")
    assert service.status("sandbox")["limits"] == {"memoryBytes": 300 << 20, "tasks": 8192}
    assert "/agentbox-sandbox-" in service.sh("cat /proc/$(pgrep -nx sleep)/cgroup")
    assert service.sh("systemctl --user show --value -p TimeoutStopUSec 'agentbox-sandbox-*'") == "10s"
    service.sh("systemctl --user restart agentboxd")
    assert alive()
    killed = service.property("MainPID")
    service.sh("systemctl --user kill -s KILL agentboxd")
    wait_until(lambda: service.property("MainPID") not in (killed, "0"))
    assert alive()


RAISE_LIMITS = """mkdir -p /tmp/group && mount -t cgroup2 none /tmp/group && cd /tmp/group &&
    mkdir below && echo $$ > below/cgroup.procs &&
    unshare -C sh -c 'echo max > memory.max; echo max > pids.max; echo tried'"""


@pytest.mark.slow
def test_a_boxs_limits_hold(service):
    assert service.inside("sandbox", shlex.join(["unshare", "-UrmC", "sh", "-c", RAISE_LIMITS])) == "tried"
    assert service.status("sandbox")["limits"] == {"memoryBytes": 300 << 20, "tasks": 8192}
    alive = mark(service, "sandbox")
    assert service.inside("sandbox", "dd if=/dev/zero of=/dev/null bs=400M count=1; echo $?") == "137"
    assert alive()


@pytest.mark.slow
def test_a_run_leaves_no_scope(service):
    def scopes():
        return service.sh("systemctl --user list-units --all --no-legend 'agentbox-*.scope'")

    before = scopes()
    service.sh("mkdir -p plain; agentbox -C plain run --write -- touch made; rm plain/made; rmdir plain")
    wait_until(lambda: scopes() == before)


@pytest.mark.slow
def test_the_watchdog_is_fed_and_replaces_a_hung_daemon(service):
    service.sh(
        f"""mkdir {UNITS}/agentboxd.service.d
        printf '[Service]\\nWatchdogSec=3\\nWatchdogSignal=KILL\\n' >{UNITS}/agentboxd.service.d/quick.conf
        systemctl --user daemon-reload; systemctl --user restart agentboxd"""
    )
    try:
        pid, first = service.property("MainPID"), service.property("WatchdogTimestampMonotonic")
        wait_until(lambda: service.property("WatchdogTimestampMonotonic") != first)
        assert service.property("MainPID") == pid
        service.sh(f"kill -STOP {pid}")
        wait_until(lambda: service.property("MainPID") not in (pid, "0"))
    finally:
        service.sh(
            f"rm -r {UNITS}/agentboxd.service.d; systemctl --user daemon-reload; "
            "systemctl --user reset-failed; systemctl --user restart agentboxd"
        )


@pytest.mark.slow
def test_logout_stops_boxes_before_their_scopes(service):
    service.sh("agentbox -C sandbox up")
    box = service.status("sandbox")["id"]
    service.root("systemctl stop user@1000")
    service.log_in()
    wait_until(lambda: service.property("ActiveState") == "active")
    assert "stopped for the shutdown" in service.journal(f"AGENTBOX_BOX={box}", "PRIORITY=6")
    assert service.status("sandbox")["state"] == "stopped"


@pytest.mark.slow
def test_shutdown_waits_until_the_boxes_are_stopped(service):
    service.sh("agentbox -C sandbox up")
    wait_until(lambda: "Saving the boxes" in service.sh("systemd-inhibit --list --mode=delay"))
    boot = service.sh("tr -d - </proc/sys/kernel/random/boot_id")
    service.power_cycle()
    log = service.journal(f"_BOOT_ID={boot}")
    assert 0 < log.rfind("stopped for the shutdown") < log.rfind("Stopping agentboxd.service")
    assert log.rfind("Started agentboxd.service") < log.rfind("stopped for the shutdown")
    assert service.status("sandbox")["state"] == "stopped"


@pytest.fixture(scope="module")
def nested(machine):
    if not NESTED:
        pytest.skip("a VM inside a VM takes minutes; set AGENTBOX_TEST_NESTED=1")
    builder = [REPOSITORY / "daemon/image/debian/build-image", CACHE / "agentbox", "bookworm", "", ""]
    image = subprocess.check_output(builder, text=True).strip()
    with subprocess.Popen(
        ["tar", "-cSC", os.path.dirname(image), os.path.basename(image)], stdout=subprocess.PIPE
    ) as tar:
        machine.sh("mkdir -p .cache/agentbox/images; tar -xC .cache/agentbox/images", stdin=tar.stdout)
    machine.add_project("vm", flake("vm", "vm.memorySize = 256; vm.cores = 1;"))
    # Emulated twice over, a boot can take longer than `up` waits. A new daemon asks again at each command.
    machine.sh("agentbox service install; setsid agentbox -C vm up </dev/null >/dev/null 2>&1 &")
    wait_until(lambda: "libvirt session daemon" in machine.sh("sleep 5; systemctl --user --no-pager -l"), 300)
    machine.sh("systemctl --user kill -s KILL agentboxd")
    wait_until(lambda: machine.sh("agentbox -C vm exec -- echo booted || true"), 1800, "the boot")
    return mark(machine, "vm")


@pytest.mark.slow
def test_a_vm_and_libvirt_leave_the_service(nested, service):
    status = service.status("vm")
    assert f"/agentbox-{status['id']}-" in service.sh(f"cat /proc/{status['pid']}/cgroup")
    members = service.sh(f"cat /sys/fs/cgroup{service.property('ControlGroup')}/cgroup.procs")
    assert members == str(service.daemon())
    service.sh("systemctl --user restart agentboxd")
    assert nested() and service.status("vm")["pid"] == status["pid"]


@pytest.mark.slow
def test_a_vms_clock_follows_the_host(nested, service):
    """A box cannot sleep, but the kernel reports a wake-up just as it does this jump."""

    def right():
        before, guest, after = service.sh("date +%s; agentbox -C vm exec -- date +%s; date +%s").split()
        return int(before) - 2 <= int(guest) <= int(after) + 2

    assert right()
    service.root("date -s '+1 hour'")
    wait_until(right, 20, "the right time")


@pytest.mark.slow
def test_a_vm_keeps_its_memory_over_a_shutdown(nested, service):
    assert nested()
    service.power_cycle()
    assert service.status("vm")["state"] == "suspended"
    assert nested()
