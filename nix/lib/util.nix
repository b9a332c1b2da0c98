# The few helpers that the library needs where there is no nixpkgs.
let
  inherit (builtins) concatStringsSep elem filter foldl' replaceStrings;
in
rec {
  optional = condition: value: if condition then [ value ] else [ ];
  optionals = condition: values: if condition then values else [ ];
  optionalAttrs = condition: attrs: if condition then attrs else { };
  optionalString = condition: text: if condition then text else "";
  unique = foldl' (seen: value: if elem value seen then seen else seen ++ [ value ]) [ ];
  mergeAttrs = foldl' (a: b: a // b) { };
  mapAttrsToList = f: attrs: map (name: f name attrs.${name}) (builtins.attrNames attrs);
  genAttrs = names: f: builtins.listToAttrs (map (name: { inherit name; value = f name; }) names);
  splitOn = separator: text: filter builtins.isString (builtins.split separator text);
  isDerivation = value: builtins.isAttrs value && (value.type or null) == "derivation";
  lines = list: concatStringsSep "" (map (line: line + "\n") list);
  shellQuote = text: "'${replaceStrings [ "'" ] [ "'\\''" ] text}'";

  hostSystems = [ "x86_64-linux" "aarch64-linux" "x86_64-darwin" "aarch64-darwin" ];
  guestSystem = hostSystem:
    if elem hostSystem hostSystems then replaceStrings [ "darwin" ] [ "linux" ] hostSystem
    else throw "agentbox: hostSystem \"${hostSystem}\" is not one of ${toString hostSystems}";
}
