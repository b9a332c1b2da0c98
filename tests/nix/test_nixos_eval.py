"""The NixOS guest, evaluated to its derivation against real nixpkgs."""
import pytest
from nixcli import REPO, SYSTEM, Evaluator, flake_outputs, nixpkgs

EVERYTHING = """{ pkgs, ... }: { agentbox = {
  vm = { hostname = "box"; cores = 2; idleSuspendMinutes = 0.5; };
  user = { name = "ada"; shell = pkgs.zsh; extraGroups = [ "wheel" "audio" ]; };
  networking = { ports = [ 3000 ]; ssh.permitRootLogin = "prohibit-password"; };
  packages.extra = [ pkgs.go "python3Packages.pip" ];
  environment = { editor = "nano"; variables.TEXT = "it's $HOME"; };
  hostShares = [ { hostPath = ".gitconfig"; } ];
  secrets.TOKEN = { hosts = [ "example.test" ]; env = "TOKEN"; };
  docker = { enable = true; syncConfigFromHost = true; };
} // builtins.mapAttrs (_: _: { enable = true; }) (import (library + "/lib/agents.nix")); }"""


def config_of(module):
    return f"(agentbox.lib.mkDevVm {{ inherit hostSystem; extraConfig = {module}; }}).config"


@pytest.fixture(scope="module")
def nix(tmp_path_factory):
    nixpkgs()
    return Evaluator(tmp_path_factory.mktemp("nixos"))


@pytest.fixture(scope="module")
def system(nix):
    return nix.value(
        f"""with {config_of(EVERYTHING)}; {{
      inherit warnings;
      inherit (system.build.agentbox) drvPath manifest;
      fstab = environment.etc.fstab.text;
      units = builtins.mapAttrs (_: unit: if unit.enable then unit.text else "masked") systemd.units;
      modules = {{
        inInitrd = boot.initrd.availableKernelModules ++ boot.initrd.kernelModules;
        loaded = boot.initrd.kernelModules ++ boot.kernelModules;
      }};
      conf = builtins.mapAttrs (name: _: environment.etc."systemd/${{name}}.conf".text)
        {{ system = 1; journald = 1; logind = 1; }};
      hosts = system.nssDatabases.hosts;
      initrdUnits = builtins.mapAttrs (_: unit: unit.text) boot.initrd.systemd.units;
      sshd = services.openssh.settings // {{ inherit (services.openssh) extraConfig hostKeys; }};
      user = {{ inherit (users.users.ada) uid home extraGroups hashedPassword; }};
      packages = map (package: package.pname or package.name) environment.systemPackages;
      profile = environment.extraInit;
      etc = builtins.attrNames environment.etc;
      hostname = networking.hostName;
    }}""",
        with_nixpkgs=True,
    )


def test_the_manifest_names_what_the_daemon_boots(system):
    boot = system["manifest"]["boot"]
    assert system["warnings"] == []
    assert system["drvPath"].endswith("-agentbox-manifest.drv")
    assert all(boot[part].startswith("/nix/store/") for part in ("kernel", "initrd", "storeImage"))
    assert boot["cmdline"][0].startswith("init=/nix/store/")
    assert "boot.panic_on_fail" in boot["cmdline"]


def test_the_store_is_an_overlay_on_the_image_and_the_root_formats_itself(system):
    mounts = {line.split()[1]: line.split() for line in system["fstab"].splitlines() if line[:1] not in "#"}
    assert mounts["/"][0] == "/dev/disk/by-id/virtio-root" and "x-systemd.makefs" in mounts["/"][3]
    assert mounts["/nix/.ro-store"][:3] == ["/dev/disk/by-id/virtio-store", "/nix/.ro-store", "erofs"]
    assert "upperdir=/sysroot/nix/.rw-store/upper" in mounts["/nix/store"][3]
    reset = system["initrdUnits"]["agentbox-reset-store.service"]
    assert "Before=sysroot-nix-store.mount rw-sysroot-nix-store.service" in reset
    assert "rw-sysroot-nix-store.service" in system["initrdUnits"]


def test_the_helper_and_sshd_keep_the_boot_contract(system):
    helper = system["units"]["agentbox-guest.service"].splitlines()
    assert {"ExecStart=/run/agentbox/agentbox-guest", "Restart=always", "KillMode=process"} <= set(helper)
    assert "ListenStream=127.0.0.1:22" in system["units"]["sshd.socket"]
    sshd = system["sshd"]
    assert sshd["hostKeys"] == [] and "HostKey /run/agentbox/ssh/host_key" in sshd["extraConfig"]
    assert not sshd["PasswordAuthentication"] and not sshd["KbdInteractiveAuthentication"]
    assert system["units"]["sshd-keygen.service"] == "masked"


def test_the_helper_starts_when_commands_can_run(system):
    helper, register = (system["units"][f"agentbox-{name}.service"] for name in ("guest", "register-store"))
    assert "After=basic.target suid-sgid-wrappers.service" in helper and "Before=sysinit.target" in register
    assert {"virtio_pci", "virtio_blk", "ext4", "erofs", "overlay"} <= set(system["modules"]["inInitrd"])
    needed = {"virtio_console", "nf_tables", "nft_chain_nat", "nft_redir", "nft_fib_ipv4"}
    assert needed <= set(system["modules"]["loaded"])


def test_nothing_waits_for_a_network_card_or_takes_over_what_the_helper_sets(system):
    rivals = ["dhcpcd", "firewall", "nftables", "resolvconf", "systemd-networkd", "systemd-resolved"]
    for name in [*rivals, "systemd-timesyncd", "serial-getty@"]:
        assert system["units"].get(f"{name}.service", "masked") == "masked", name


def test_what_the_helper_writes_in_etc_is_not_in_the_store(system):
    """A link in /etc can be replaced, but nothing can be made under one, or written through it."""
    assert not {"resolv.conf", "machine-id", "profile.d", "ssl", "ssl/certs"} & set(system["etc"])
    assert "ssl/certs/ca-certificates.crt" in system["etc"]
    assert ". /etc/profile.d/agentbox-net.sh" in system["profile"]


def test_a_new_name_and_machine_id_leave_the_system_working(system):
    assert "myhostname" in system["hosts"]
    assert "Storage=volatile" in system["conf"]["journald"]


def test_logouts_and_shutdowns_do_no_harm(system):
    assert "RemoveIPC=false" in system["conf"]["logind"]
    assert "DefaultTimeoutStopSec=20s" in system["conf"]["system"]
    assert "poweroff --force" in system["units"]["emergency.service"]


def test_the_other_architecture_evaluates_without_ssh(nix):
    other = "aarch64-linux" if SYSTEM == "x86_64-linux" else "x86_64-linux"
    built = nix.value(
        f"""with (agentbox.lib.mkDevVm {{
        hostSystem = "{other}"; extraConfig.agentbox.networking.ssh.enable = false; }}).config;
      {{ inherit (system.build.agentbox) drvPath system; ssh = systemd.sockets ? sshd; }}""",
        with_nixpkgs=True,
    )
    assert built["drvPath"].endswith(".drv") and (built["system"], built["ssh"]) == (other, False)


def test_options_take_effect(system):
    assert system["hostname"] == "box"
    assert system["sshd"]["PermitRootLogin"] == "prohibit-password"
    user = system["user"]
    assert (user["uid"], user["home"], user["hashedPassword"]) == (1000, "/home/ada", "*")
    assert set(user["extraGroups"]) == {"wheel", "audio", "docker"}
    assert {"go", "pip", "zsh", "direnv", "claude-code", "codex", "auggie"} <= set(system["packages"])
    assert "export TEXT='it'\\''s $HOME'" in system["profile"]
    assert "export EDITOR='nano'" in system["profile"]


def test_both_evaluators_give_the_same_settings(nix):
    module = """{ agentbox = {
      user.name = "ada"; environment.editor = "vi"; development.direnv.enable = true;
      hostShares = [ { hostPath = ".x"; } ]; claudecode = { enable = true; apiKeyFromHost = true; };
    }; }"""
    settings = nix.value(
        f"""[ {config_of(module)}.system.build.agentboxSettings
      (agentbox.lib.mkDebianVm {{ inherit hostSystem; extraConfig = {module}; }}).manifest.settings ]""",
        with_nixpkgs=True,
    )
    assert [each["networking"].pop("allow") for each in settings] == [
        ["nix", "claudecode"],
        ["apt", "npm", "claudecode"],
    ]
    assert settings[0] == settings[1]


def test_a_misspelt_option_is_named_with_its_file(nix):
    config = config_of("{ agentbox.vm.core = 1; }")
    error = nix.error(f"{config}.system.build.agentbox.drvPath", with_nixpkgs=True)
    assert "`agentbox.vm.core' does not exist" in error and str(nix.file) in error


def test_the_example_and_its_apps_evaluate(nix):
    outputs = flake_outputs(REPO / "examples/node-nixos/.agentbox/flake.nix")
    built, app = nix.value(
        f"""with {outputs}; [
      nixosConfigurations.vm-{SYSTEM}.config.system.build.agentbox.drvPath
      (agentbox.lib.mkVmApps {{ inherit nixosConfigurations; }}).{SYSTEM}.vm.program ]""",
        with_nixpkgs=True,
    )
    assert built.endswith(".drv") and app.endswith("-agentbox-vm")


def test_a_sandbox_profile_takes_packages_and_names(nix):
    built = nix.value(
        """(agentbox.lib.mkSandbox { inherit hostSystem;
      extraConfig = { pkgs, ... }: { agentbox.packages.extra = [ pkgs.jq "ripgrep" ]; }; }).manifest""",
        with_nixpkgs=True,
    )
    assert built["settings"]["packages"]["extra"] == ["jq", "ripgrep"]
    assert built["sandbox"]["profile"].endswith("-agentbox-profile")
