# A Debian VM for a Python project, with Docker and a token that the box never sees.
{
  inputs.agentbox.url = "flake:agentbox";

  outputs = { self, agentbox }: {
    packages = agentbox.lib.forAllSystems (hostSystem: {
      agentbox = agentbox.lib.mkDebianVm {
        inherit hostSystem;
        extraConfig.agentbox = {
          vm.hostname = "python-vm";
          packages.extra = [ "python3" "python3-venv" ];
          docker.enable = true;
          networking.allow = [ "pypi" "docker" "api.github.com" ];
          secrets.GH_TOKEN = { hosts = [ "api.github.com" ]; env = "GH_TOKEN"; };
          project.source.copy.includeIgnored = [ ".env.test" ];
          hooks.postCreate = "python3 -m venv ~/venv";
        };
      };
    });
  };
}
