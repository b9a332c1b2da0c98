# A bubblewrap box: the host's own programs, with Codex's login and little of the network.
{
  inputs.agentbox.url = "flake:agentbox";

  outputs = { self, agentbox }: {
    packages = agentbox.lib.forAllSystems (hostSystem: {
      agentbox = agentbox.lib.mkSandbox {
        inherit hostSystem;
        extraConfig.agentbox = {
          networking.allow = [ "crates" ];
          codex = { enable = true; syncConfigFromHost = true; };
        };
      };
    });
  };
}
