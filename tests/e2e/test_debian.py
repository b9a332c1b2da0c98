"""The Debian guest: its image, its packages and Docker."""
import base64
import http.server
import os
import subprocess
import threading
from pathlib import Path

import pytest

from images import BUILDER, build_image, seed_base


def test_the_system_boots_cleanly_and_fills_its_disk(vm):
    assert vm.sh("systemctl is-system-running --wait") == "running\n"
    disk, _, file_system = vm.sh("cat /sys/block/vda/size; df -B512 --output=size /").split()
    assert int(file_system) > 0.95 * int(disk)
    assert vm.sh("ls /etc/ssh | grep -c _key || true") == "0\n"
    assert vm.sh("logger still heard; journalctl --sync; journalctl -qo cat -g 'still heard'", root=True)
    vm.sh("modprobe -n -a 9p 9pnet_virtio virtiofs overlay veth br_netfilter tun fuse", root=True)


@pytest.fixture(scope="module", params=["bookworm", "trixie"])
def equipped(host, request):
    extras = 'docker.enable = true; packages.npm = [ "cowsay@1.6.0" ];'
    box = host.project(config=f'debian.release = "{request.param}"; {extras}')
    yield box.up()
    box.destroy()


@pytest.mark.slow
def test_docker_starts_on_demand_and_runs_a_container_without_sudo(equipped):
    assert equipped.sh("systemctl is-active docker containerd || true") == "inactive\ninactive\n"
    equipped.sh("tar -chf /tmp/root.tar /bin/cat $(ldd /bin/cat | grep -o '/[^ ]*')")
    equipped.sh("docker import /tmp/root.tar cat && echo shared >/tmp/given")
    said = equipped.sh("id -un; docker run --rm -v /tmp/given:/given cat /bin/cat /given /proc/1/comm")
    assert said == "dev\nshared\ncat\n"


def expect_the_bulk_file_in_use(box):
    data, status = os.urandom(16 << 20), box.status()
    assert box.exec("cat", input=data, text=False).stdout == data
    bulk = Path(box.host.json("daemon", "status")["run"], status["id"] + ".bulk").read_bytes()
    outward, inward = (bulk[start:][:32] in data for start in (12000, 12000 + (1 << 20)))
    assert inward and outward == (status["accel"] == "tcg")


def test_large_data_takes_the_bulk_file(vm):
    expect_the_bulk_file_in_use(vm)


@pytest.mark.slow
def test_each_releases_kernel_can_use_the_bulk_file(equipped):
    expect_the_bulk_file_in_use(equipped)


@pytest.mark.slow
def test_npm_packages_are_in_the_image(equipped):
    assert "< moo >" in equipped.exec("cowsay", "moo").stdout
    assert equipped.sh("find /usr/local ! -user root") == ""


@pytest.mark.slow
def test_a_changed_package_set_keeps_the_boxs_data(project):
    box = project().up()
    box.sh("echo kept | tee ~/note /tmp/note | sudo tee /etc/note")

    box.configure('packages.extra = [ "hello" "tree" "curl" ];')
    box.run("up")
    assert box.exec("hello").stdout == "Hello, world!\n"

    box.configure('packages.extra = [ "hello" "no-such-package-here" ];')
    assert "no-such-package-here" in box.run("up", check=1).stderr
    assert box.exec("hello").stdout == "Hello, world!\n"

    box.configure('packages.extra = [ "tree" ]; debian.release = "trixie";')
    assert "stays on Debian bookworm" in box.run("up").stderr
    assert box.sh("command -v tree; command -v curl") == "/usr/bin/tree\n/usr/bin/curl\n"
    box.exec("hello", check=127)
    assert box.sh("cat ~/note /tmp/note /etc/note") == "kept\n" * 3
    assert "packages" not in box.run("up").stderr


@pytest.mark.parametrize(
    "name, said",
    [
        ("no-such-package-here", "Unable to locate package no-such-package-here"),
        ("a; reboot", "a; reboot"),
        ("--purge", "--purge"),
    ],
)
def test_a_bad_package_name_is_named(project, name, said):
    assert said in project(config=f'packages.extra = [ "{name}" ];').run("up", check=1).stderr


def test_the_hosts_mirror_is_used_and_its_password_stays_out(tmp_path):
    upstream = (build_image() / "mirrors").read_text().split()[0]
    password, asked = os.urandom(12).hex(), []
    login = "Basic " + base64.b64encode(f"me:{password}".encode()).decode()

    class Mirror(http.server.BaseHTTPRequestHandler):
        """Demands the password, then sends apt on to the real mirror."""

        def do_GET(self):
            allowed = self.headers["Authorization"] == login
            asked.append((self.path, allowed))
            self.send_response(302 if allowed else 401)
            self.send_header("Location", upstream + self.path)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        (tmp_path / "lists/partial").mkdir(parents=True)
        (tmp_path / "sources.list").write_text(
            f"deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://me:{password}@{address} "
            "bookworm main\n"
        )
        (tmp_path / "apt.conf").write_text(
            f'Dir::Etc::sourcelist "{tmp_path}/sources.list"; Dir::Etc::sourceparts "-"; Dir::Etc::parts "-";'
            f'Dir::State::lists "{tmp_path}/lists"; Dir::Cache "{tmp_path}"; APT::Sandbox::User "root";'
        )
        env = os.environ | {"APT_CONFIG": str(tmp_path / "apt.conf")}
        subprocess.run(["apt-get", "-qq", "update"], env=env, check=True)
        seed_base(tmp_path / "cache")
        image = build_image(tmp_path / "cache", "hello", env=env)
        server.shutdown()

    assert any("/hello_" in path and allowed for path, allowed in asked)
    assert (image / "mirrors").read_text() == f"http://{address}\n"
    assert subprocess.run(["grep", "-rqF", password, tmp_path / "cache"]).returncode == 1
    subprocess.run(["rm", "-rf", tmp_path / "cache"], check=True)


def test_pruning_spares_images_in_use_and_builds_in_progress(tmp_path):
    for name in ("kept", "unused"):
        for kind in ("bases", "images"):
            (tmp_path / kind / name).mkdir(parents=True)
        (tmp_path / f"bases/{name}/kernel").write_bytes(os.urandom(1 << 20))
        os.link(tmp_path / f"bases/{name}/kernel", tmp_path / f"images/{name}/kernel")
        (tmp_path / f"images/{name}/key").write_text(f"{name}0123\n")
    (tmp_path / "images/interrupted.work").mkdir()
    prune = [BUILDER, "--prune", tmp_path, "kept"]

    subprocess.run(["flock", "--shared", tmp_path / "images.lock", *prune], check=True)
    assert len(list(tmp_path.glob("*/*"))) == 5
    assert 1 << 20 <= int(subprocess.check_output(prune)) < 2 << 20
    assert sorted(tmp_path.glob("*/*")) == [tmp_path / "bases/kept", tmp_path / "images/kept"]
