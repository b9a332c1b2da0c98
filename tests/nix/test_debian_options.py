"""Options on a booted Debian box, and a change of them on its used disk."""
import subprocess

HASH = "$6$salt$hash"
FIRST = f"""
  vm.hostname = "options";
  project.destPath = "/work/the project";
  user = {{ name = "ada"; home = "/srv/ada home"; hashedPassword = "{HASH}"; }};
  user.extraGroups = [ "wheel" "audio" "team" ];
  networking.ssh = {{ permitRootLogin = "prohibit-password"; passwordAuth = true; }};
  environment = {{ editor = "ed"; variables.TEXT = "it's $HOME"; }};
  development.git.safeDirectories = [ "/data" ];
"""
SECOND = """
  vm.cores = 1;
  project.destPath = "/work/the project";
  user = { name = "bob"; extraGroups = [ ]; shell = "dash"; };
  development.nix.enableFlakes = false;
"""


def sshd_settings(box):
    return set(box.sh("/usr/sbin/sshd -T", root=True).splitlines())


def test_options_take_effect_and_a_change_keeps_the_users_files(project, tmp_path):
    box = project(config=FIRST, files={"README": "hello\n"}).up()
    facts = box.sh('echo "$(hostname) $(id -un) $(id -u) $(nproc) $EDITOR $TEXT"; pwd; cat README')
    assert facts.splitlines() == ["options ada 1000 2 ed it's $HOME", "/work/the project", "hello"]
    assert box.sh("echo ~") == "/srv/ada home\n"
    assert set(box.sh("id -Gn").split()) == {"ada", "sudo", "audio", "team"}
    assert box.exec("sudo", "-n", "getent", "shadow", "ada").stdout.startswith(f"ada:{HASH}:")
    assert box.sh("git config --system --get-all safe.directory") == "/data\n"
    assert "flakes" in box.sh("cat /etc/nix/nix.conf")
    assert {"permitrootlogin without-password", "passwordauthentication yes"} <= sshd_settings(box)

    (tmp_path / "ssh").write_text(box.run("ssh-config").stdout)
    alias = (tmp_path / "ssh").read_text().split("Host ", 1)[1].split()[0]
    login = subprocess.run(
        ["ssh", "-T", "-F", tmp_path / "ssh", alias],
        input='echo "$USER $TEXT"',
        capture_output=True,
        text=True,
        check=True,
    )
    assert login.stdout.endswith("ada it's $HOME\n")

    box.sh("echo mine >~/notes; echo work >draft")
    box.configure(SECOND)
    box.up()
    facts = box.sh('echo "$(id -Gn) $SHELL $(nproc) ${TEXT-unset}"; echo ~; cat ~/notes draft')
    assert facts.splitlines() == ["bob /bin/dash 1 unset", "/home/bob", "mine", "work"]
    box.exec("sudo", "-n", "true", check=1)
    assert box.sh("getent shadow bob", root=True).split(":")[1] == "*"
    assert box.sh("cat /etc/nix/nix.conf") == ""
    assert {"permitrootlogin no", "passwordauthentication no"} <= sshd_settings(box)
