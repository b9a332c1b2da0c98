# A guest as awkward as NixOS that builds without nixpkgs: its kernel, initrd and erofs store image are store
# paths, its root disk starts blank, /nix/store is an overlay, and only /bin/sh and /usr/bin/env are at fixed paths.
# `parts` is the folder that parts.py fills from this machine.
{ agentbox, parts, hostSystem, extraConfig }:
let
  library = path: "${agentbox}/${path}";
  config = import (library "lib/eval.nix") { guest = "nixos"; modules = [ extraConfig ]; };
  inherit (import (library "lib/settings.nix") { guest = "nixos"; inherit config; }) settings;

  built = derivation {
    name = "standin";
    system = hostSystem;
    builder = "${parts}/bin/busybox";
    args = [ "sh" ./build.sh ];
    outputs = [ "out" "toplevel" ];
    inherit parts;
    inherit (import (library "guests/etc.nix") settings) exports gitconfig;
    inherit (settings.user) home;
    user = settings.user.name;
    stage1 = ./stage1.sh;
    stage2 = ./stage2.sh;
    resetStore = library "guests/reset-store.sh";
    allowSubstitutes = false;
  };
in
{
  config.system.build.agentbox = (import (library "lib/manifest.nix")).build {
    system = hostSystem;
    keep = [ built ];
    manifest = {
      backend = "vm";
      guest = "nixos";
      inherit settings;
      boot = {
        kernel = "${built}/kernel";
        initrd = "${built}/initrd";
        storeImage = "${built}/store.erofs";
        cmdline = [ "init=${built.toplevel}/init" "quiet" ];
      };
    };
  };
}
