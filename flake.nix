{
  description = "agentbox: per-project sandboxes for coding agents";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-25.11";

  outputs = { self, nixpkgs }:
    let
      forEachSystem = make:
        nixpkgs.lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (system: make nixpkgs.legacyPackages.${system});
      packageOf = pkgs: self.packages.${pkgs.stdenv.hostPlatform.system}.default;
    in
    import ./nix { inherit nixpkgs; } // {
      # Not named `agentbox`: that is where the daemon looks for a project's box.
      packages = forEachSystem (pkgs: { default = pkgs.callPackage ./packaging/nix/package.nix { }; });

      overlays.default = final: _: { agentbox = final.callPackage ./packaging/nix/package.nix { }; };

      devShells = forEachSystem (pkgs: {
        default = pkgs.callPackage ./packaging/nix/shell.nix { agentbox = packageOf pkgs; };
      });

      checks = forEachSystem (pkgs: import ./packaging/nix/checks.nix { inherit pkgs; agentbox = packageOf pkgs; });

      homeManagerModules.default = import ./packaging/nix/home-manager.nix { inherit packageOf; };
    };
}
