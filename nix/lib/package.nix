# A package option's value as a derivation: a string such as "python3Packages.pip" names one in nixpkgs.
pkgs: package:
if builtins.isString package then
  builtins.foldl' (set: name: set.${name} or (throw "agentbox: nixpkgs has no package \"${package}\""))
    pkgs ((import ./util.nix).splitOn "\\." package)
else package
