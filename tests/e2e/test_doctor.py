import os
import shutil

import pytest

from accounts import account, installation, user_host
from harness import Host


def by_name(report):
    return {check["name"]: check for check in report["checks"]}


def test_a_host_that_is_set_up_passes(host):
    report = host.json("doctor")
    checks = by_name(report)
    assert report["ok"]
    assert host.command("nix", "--version").stdout.strip() in checks["nix"]["detail"]
    for name in ("libvirt", "qemu", "qemu-img", "user-namespaces", "debian-image"):
        assert checks[name]["status"] == "ok", checks[name]
    assert all(bool(check["fix"]) == (check["status"] != "ok") for check in checks.values())
    printed = host.run("doctor").stdout
    for name, check in checks.items():
        assert name in printed and (check["fix"] or "").split("\n")[0] in printed


def test_the_kvm_check_agrees_with_what_a_vm_gets(host, vm):
    works = by_name(host.json("doctor"))["kvm"]["status"] == "ok"
    assert vm.status()["accel"] == ("kvm" if works else "tcg")


def test_missing_programs_come_with_their_packages(tmp_path):
    for name in ("bash", "dirname", "realpath"):
        (tmp_path / name).symlink_to(shutil.which(name))
    with Host(env={"PATH": str(tmp_path)}) as bare:
        report = bare.json("doctor", check=1)
        assert "nix-bin" in bare.run("doctor", check=1).stdout
    assert not report["ok"]
    checks = by_name(report)
    for name, status, package in [
        ("nix", "fail", "nix-bin"),
        ("qemu-img", "fail", "qemu-utils"),
        ("user-namespaces", "warn", "bubblewrap"),
        ("debian-image", "warn", "mmdebstrap"),
    ]:
        assert (checks[name]["status"], checks[name]["fix"]) == (status, f"sudo apt-get install {package}")


def test_a_libvirt_that_cannot_be_reached_fails(tmp_path):
    with Host(env={"AGENTBOX_LIBVIRT_URI": f"qemu+unix:///system?socket={tmp_path}/absent"}) as lost:
        check = by_name(lost.json("doctor", check=1))["libvirt"]
    assert check["status"] == "fail" and f"{tmp_path}/absent" in check["detail"]
    assert "AGENTBOX_LIBVIRT_URI" in check["fix"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make an account")
def test_a_user_without_subordinate_ids_gets_a_fix_that_works():
    with account("--system") as name, installation() as prefix, user_host(prefix, name) as user:
        assert "usermod --add-subuids" in user.project().run("up", check=1).stderr
        check = by_name(user.json("doctor"))["debian-image"]
        assert by_name(user.json("doctor"))["user-namespaces"]["status"] == "ok"
        assert check["status"] == "warn" and "/etc/subuid" in check["detail"]
        sudo, program, *arguments = check["fix"].split()
        assert (sudo, program, arguments[-1]) == ("sudo", "usermod", name)
        assert os.spawnv(os.P_WAIT, "/usr/sbin/usermod", [program, *arguments]) == 0
        assert by_name(user.json("doctor"))["debian-image"]["status"] == "ok"
