# The outputs of the agentbox flake.
{ nixpkgs }:
let
  util = import ./lib/util.nix;
in
{
  nixosModules.default = ./guests/nixos.nix;

  lib = {
    forAllSystems = util.genAttrs util.hostSystems;
    forAllVms = f: builtins.listToAttrs (map (system: { name = "vm-${system}"; value = f system; }) util.hostSystems);
    mkDebianVm = import ./guests/debian.nix;
    mkSandbox = import ./guests/sandbox.nix { inherit nixpkgs; };

    mkDevVm = { hostSystem, extraConfig ? { }, modules ? [ ] }@args:
      let
        # Gives NixOS's errors the user's file name in place of <unknown-file>.
        located = name: imports:
          let position = builtins.unsafeGetAttrPos name args;
          in { inherit imports; } // util.optionalAttrs (position != null) { _file = position.file; };
      in
      nixpkgs.lib.nixosSystem {
        system = util.guestSystem hostSystem;
        specialArgs = { inherit hostSystem; hostPkgs = nixpkgs.legacyPackages.${hostSystem}; };
        modules = [
          ./guests/nixos.nix
          { nixpkgs.config.allowUnfree = true; }
          (located "extraConfig" [ extraConfig ])
          (located "modules" modules)
        ];
      };

    # `nix run .#vm` hands over to the installed agentbox, which owns the box.
    mkVmApps = { nixosConfigurations }:
      util.genAttrs (builtins.filter (system: nixosConfigurations ? "vm-${system}") util.hostSystems) (system:
        let
          vm = {
            type = "app";
            program = toString (nixpkgs.legacyPackages.${system}.writeShellScript "agentbox-vm" ''
              if ! command -v agentbox >/dev/null; then
                echo "This VM is run by agentbox, which is not on PATH." >&2
                exit 127
              fi
              agentbox up "$@" && exec agentbox shell
            '');
          };
        in
        { inherit vm; default = vm; });
  };
}
