# A NixOS VM for a Node.js service with its own PostgreSQL, and Claude Code inside.
{
  inputs = {
    nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";
    agentbox.url = "flake:agentbox";
  };

  outputs = { self, nixpkgs, agentbox }: {
    nixosConfigurations = agentbox.lib.forAllVms (hostSystem: agentbox.lib.mkDevVm {
      inherit hostSystem;
      extraConfig = { pkgs, ... }: {
        agentbox = {
          vm.hostname = "node-vm";
          packages.extra = [ pkgs.nodejs pkgs.pnpm ];
          networking = { allow = [ "npm" "github" ]; ports = [ 3000 ]; };
          claudecode = { enable = true; apiKeyFromHost = true; };
          hooks.postCreate = "if [ -f package.json ]; then pnpm install; fi";
          checks.database = "pg_isready";
        };

        # Any NixOS option works here.
        services.postgresql = {
          enable = true;
          ensureDatabases = [ "dev" ];
          ensureUsers = [{ name = "dev"; ensureDBOwnership = true; }];
        };
      };
    });
  };
}
