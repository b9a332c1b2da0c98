# A bubblewrap box for a project whose test fails: see docs/agents.md.
{
  inputs.agentbox.url = "flake:agentbox";

  outputs = { self, agentbox }: {
    packages = agentbox.lib.forAllSystems (hostSystem: {
      agentbox = agentbox.lib.mkSandbox { inherit hostSystem; };
    });
  };
}
