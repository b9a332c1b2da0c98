{
  # agentboxd supplies this input from its own files.
  inputs.agentbox.url = "flake:agentbox";

  outputs = { self, agentbox }: {
    packages = agentbox.lib.forAllSystems (hostSystem: {
      agentbox = agentbox.lib.mkDebianVm {
        inherit hostSystem;
        extraConfig.agentbox = {
          vm.hostname = "hello-vm";
          vm.memorySize = 1024;

          # For `agentbox exec -- make test`, turn this on and run `agentbox up`.
          # packages.extra = [ "gcc" "libc6-dev" "make" ];
        };
      };
    });
  };
}
