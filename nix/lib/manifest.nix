# The derivation that the daemon builds. Nix's built-in buildenv is the one builder that needs no program,
# and it always names its manifest link `manifest.nix`: here that file is JSON.
rec {
  # Earlier paths win a collision.
  linkTree = { name, system, paths, text ? "[]" }: derivation {
    inherit name system;
    builder = "builtin:buildenv";
    manifest = builtins.toFile "${name}.json" (builtins.unsafeDiscardStringContext text);
    derivations = builtins.genList (index: [ "true" index 1 (builtins.elemAt paths index) ]) (builtins.length paths);
    preferLocalBuild = true;
    allowSubstitutes = false;
  };

  # `keep` are folders that refer to every store path which the manifest names, so that those get built and
  # the result's GC root holds them.
  build = { system, manifest, keep ? [ ] }:
    let complete = { version = 1; files = [ ]; activation = [ ]; } // manifest;
    in linkTree { name = "agentbox-manifest"; inherit system; paths = keep; text = builtins.toJSON complete; }
      // { manifest = complete; };
}
