{
  description = "agentbox: per-project sandboxes for coding agents";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-25.11";

  outputs = { self, nixpkgs }: import ./nix { inherit nixpkgs; };
}
