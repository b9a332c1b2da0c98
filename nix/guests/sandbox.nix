# lib.mkSandbox: the manifest of a bubblewrap box. nixpkgs is touched only if the config uses it.
{ nixpkgs }:
{ hostSystem, extraConfig ? { }, modules ? [ ] }:
let
  util = import ../lib/util.nix;
  manifests = import ../lib/manifest.nix;
  system = util.guestSystem hostSystem;
  pkgs = import nixpkgs { inherit system; config.allowUnfree = true; };

  config = import ../lib/eval.nix {
    guest = "host";
    modules = [ extraConfig ] ++ modules;
    args = { inherit hostSystem pkgs; };
  };

  outputs = package: map (output: package.${output}) (package.meta.outputsToInstall or [ package.outputName ]);
  packages = map (import ../lib/package.nix pkgs)
    (config.packages.extra ++ util.optional (util.isDerivation config.user.shell) config.user.shell);
  profile = manifests.linkTree {
    name = "agentbox-profile";
    inherit system;
    paths = builtins.concatMap outputs packages;
  };
in
manifests.build {
  inherit system;
  keep = util.optional (packages != [ ]) profile;
  manifest = {
    backend = "bwrap";
    guest = "host";
    inherit (import ../lib/settings.nix { guest = "host"; inherit config; }) settings;
    sandbox.profile = if packages == [ ] then null else profile.outPath;
  };
}
