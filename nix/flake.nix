{
  description = "The agentbox library, which agentboxd supplies to each project as the input `agentbox`";

  # Locked, so never fetched unless used. The daemon puts the project's own nixpkgs in its place.
  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-25.11";

  outputs = { self, nixpkgs }: import ./default.nix { inherit nixpkgs; };
}
