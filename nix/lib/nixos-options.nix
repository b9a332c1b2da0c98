# options.nix as NixOS option declarations.
{ lib, config }:
let
  types = import ./types.nix;

  nixosType = type: {
    inherit (lib.types) bool lines;
    null = lib.types.nullOr (nixosType type.of);
    list = lib.types.listOf (nixosType type.of);
    attrs = lib.types.addCheck (lib.types.attrsOf (nixosType type.of))
      (value: builtins.all (types.accepts type.key) (builtins.attrNames value))
    // { description = "${types.describe type}, each named by a ${type.key.name}"; };
    record = lib.types.submodule ({ config, ... }: { options = declare config type.fields; });
  }.${type.kind} or (lib.mkOptionType {
    name = "agentbox-${type.kind}";
    description = types.describe type;
    check = types.accepts type;
    merge = lib.options.mergeEqualOption;
  });

  declare = scope: builtins.mapAttrs (_: node:
    if !types.isOption node then declare scope node
    else lib.mkOption ({ type = nixosType node.type; description = node.doc; }
      // lib.optionalAttrs (node ? default) { default = types.defaultOf node { config = scope; guest = "nixos"; }; }
      // lib.optionalAttrs (node ? shown) { defaultText = lib.literalMD node.shown; }));
in
declare config (import ./options.nix)
