# How a NixOS guest meets the daemon: its disks, its store image, the helper and the manifest's `boot`.
{ config, lib, pkgs, utils, ... }:
let
  inherit (config.system.build) toplevel;
  closure = pkgs.closureInfo { rootPaths = [ toplevel ]; };

  # Only the system's closure: the host's store holds other projects' sources.
  storeImage = pkgs.runCommand "agentbox-store.erofs"
    {
      nativeBuildInputs = [ pkgs.erofs-utils ];
      preferLocalBuild = true;
      allowSubstitutes = false;
    } ''
    cp ${closure}/registration .registration
    echo ${toplevel} >.system
    sed 's|^${builtins.storeDir}/||' ${closure}/store-paths >paths
    tar --create --hard-dereference .registration .system -C ${builtins.storeDir} --files-from "$PWD/paths" |
      mkfs.erofs --quiet --tar=f --force-uid=0 --force-gid=0 -T 0 -L nix-store "$out"
  '';

  boot = {
    kernel = "${config.boot.kernelPackages.kernel}/${config.system.boot.loader.kernelFile}";
    initrd = "${config.system.build.initialRamdisk}/${config.system.boot.loader.initrdFile}";
    storeImage = "${storeImage}";
    cmdline = [ "init=${toplevel}/init" ] ++ config.boot.kernelParams;
  };
  inInitrd = path: "${utils.escapeSystemdPath "/sysroot${path}"}.mount";
in
{
  system.build.agentbox = (import ../lib/manifest.nix).build {
    inherit (pkgs.stdenv.hostPlatform) system;
    keep = [ (pkgs.linkFarm "agentbox-boot" (removeAttrs boot [ "cmdline" ])) ];
    manifest = { backend = "vm"; guest = "nixos"; inherit boot; settings = config.system.build.agentboxSettings; };
  };

  fileSystems = {
    "/" = {
      device = "/dev/disk/by-id/virtio-root";
      fsType = "ext4";
      autoFormat = true;
      autoResize = true;
      # The disk's unwritten parts read as zeros already, so its inode tables need no clearing.
      options = [ "discard" "noinit_itable" ];
    };
    "/nix/.ro-store" = { device = "/dev/disk/by-id/virtio-store"; fsType = "erofs"; options = [ "ro" ]; neededForBoot = true; noCheck = true; };
    "/nix/store".overlay = {
      lowerdir = [ "/nix/.ro-store" ];
      upperdir = "/nix/.rw-store/upper";
      workdir = "/nix/.rw-store/work";
    };
  };

  boot = {
    loader.grub.enable = false;
    swraid.enable = false;
    kernelParams = [
      # A panic ends QEMU, which is how the daemon learns of a failed boot.
      "boot.panic_on_fail"
      # The console is a log: systemd must not decorate it, or wait for a terminal's answers.
      "TERM=dumb"
    ];
    kernelModules = [ "nf_tables" "nft_chain_nat" "nft_redir" "nft_fib_ipv4" ];
    initrd = {
      availableKernelModules = [ "virtio_pci" "virtio_blk" ];
      kernelModules = [ "virtio_console" "virtio_rng" "virtio_balloon" ];
      systemd = {
        enable = true;
        tpm2.enable = false;
        services.agentbox-reset-store = {
          requiredBy = [ (inInitrd "/nix/store") ];
          before = [ (inInitrd "/nix/store") "rw-sysroot-nix-store.service" ];
          unitConfig = { DefaultDependencies = false; RequiresMountsFor = "/sysroot/nix/.ro-store"; };
          serviceConfig = { Type = "oneshot"; RemainAfterExit = true; };
          scriptArgs = "/sysroot";
          script = builtins.readFile ./reset-store.sh;
        };
      };
    };
  };

  systemd = {
    tpm2.enable = false;
    # The daemon forces a box off after 60 s, so systemd must give up on a stubborn process before that.
    settings.Manager.DefaultTimeoutStopSec = lib.mkDefault "20s";
    sockets.sshd = lib.mkIf config.services.openssh.enable { socketConfig.MaxConnections = 1024; };
    services = {
      "serial-getty@".enable = false;
      emergency.serviceConfig.ExecStart = [ "" "${config.systemd.package}/bin/systemctl poweroff --force" ];
      sshd-keygen.enable = false;

      agentbox-register-store = lib.mkIf config.nix.enable {
        description = "Register the store image with Nix";
        wantedBy = [ "sysinit.target" ];
        before = [ "sysinit.target" ];
        after = [ "local-fs.target" ];
        unitConfig = { DefaultDependencies = false; ConditionPathExists = "!/nix/var/registered"; };
        serviceConfig = { Type = "oneshot"; RemainAfterExit = true; };
        script = ''
          ${lib.getExe' config.nix.package "nix-store"} --load-db </nix/.ro-store/.registration
          touch /nix/var/registered
        '';
      };

      agentbox-guest = {
        description = "agentbox guest helper";
        wantedBy = [ "multi-user.target" ];
        # By then sudo's wrapper exists and the sockets of sshd, Nix and Docker listen.
        after = [ "basic.target" "suid-sgid-wrappers.service" ];
        path = [ "/run/wrappers" "/run/current-system/sw" ];
        startLimitIntervalSec = 0;
        serviceConfig = {
          ExecStartPre = "${pkgs.coreutils}/bin/install -D -m 0755 /dev/vdb /run/agentbox/agentbox-guest";
          ExecStart = "/run/agentbox/agentbox-guest";
          Restart = "always";
          KillMode = "process";
          OOMScoreAdjust = -1000;
          OOMPolicy = "continue";
          TasksMax = "infinity";
          LimitNOFILE = 524288;
          StandardOutput = "journal+console";
        };
      };
    };
  };

  # There is no network card: the helper owns DNS, the clock and the packet rules.
  networking = {
    useDHCP = false;
    firewall.enable = false;
    resolvconf.enable = false;
  };
  services.timesyncd.enable = false;

  # A box gets its machine id after journald has started, and journalctl skips /var/log/journal/OTHER-ID.
  services.journald.storage = lib.mkDefault "volatile";
  # Commands belong to no login session, and must keep their shared memory when the last SSH login ends.
  services.logind.settings.Login.RemoveIPC = lib.mkDefault false;

  services.openssh = {
    startWhenNeeded = true;
    listenAddresses = [{ addr = "127.0.0.1"; port = 22; }];
    hostKeys = [ ];
    authorizedKeysFiles = [ "/run/agentbox/ssh/authorized_keys" ];
    extraConfig = "HostKey /run/agentbox/ssh/host_key";
  };

  documentation.nixos.enable = lib.mkDefault false;
  system.switch.enable = lib.mkDefault false;
}
