# Turns evaluated options into the manifest's `settings`: plain JSON, with all that is implied spelt out.
{ guest, config }:
let
  inherit (builtins) attrNames concatMap filter;
  inherit (import ./util.nix) isDerivation mapAttrsToList mergeAttrs optional optionalAttrs optionals splitOn unique;
  agents = import ./agents.nix;

  enabledNames = filter (name: config.${name}.enable) (attrNames agents);
  agentsWith = flag: map (name: agents.${name}) (filter (name: config.${name}.${flag}) enabledNames);
  enabled = agentsWith "enable";

  packageName = package: if isDerivation package then package.pname or package.name else package;
  share = path: { tag = null; hostPath = path; dest = path; mode = "700"; fileOverrides = [ ]; };
  keySecret = agent: { ${agent.key.variable} = { inherit (agent.key) hosts; env = agent.key.variable; file = null; }; };

  packageSources = {
    nixos = [ "nix" ] ++ optional (builtins.any (agent: !agent ? nixpkgs) enabled) "npm";
    debian = [ "apt" ] ++ optional (config.packages.npm != [ ] || builtins.any (agent: agent ? npm) enabled) "npm";
    host = optional (config.sandbox.devShell != null) "nix";
  };

  climbs = path: builtins.elem ".." (splitOn "/" path);
  guestPaths = [ config.user.home config.project.destPath ] ++ map (mount: mount.dest) config.mounts;
  problems =
    optional (config.project.source.type == "git" && config.project.source.git.url == null)
      "`agentbox.project.source.type' is \"git\", so `agentbox.project.source.git.url' needs a value"
    ++ optional (config.user.name == "root") "`agentbox.user.name' cannot be root; use `agentbox exec --root'"
    ++ map (path: "\"${path}\" in `agentbox.hostShares' leaves the home folder")
      (filter climbs (concatMap (entry: [ entry.hostPath entry.dest ]) config.hostShares))
    ++ map (path: "the box path \"${path}\" holds \"..\"") (filter climbs guestPaths)
    ++ builtins.concatLists (mapAttrsToList
      (name: secret:
        optional ((secret.env == null) == (secret.file == null)) "`agentbox.secrets.${name}' needs exactly one of `env' and `file'"
        ++ optional (secret.hosts == [ ]) "`agentbox.secrets.${name}.hosts' is empty")
      config.secrets)
    ++ map (name: "`agentbox.${name}.apiKeyFromHost' needs `agentbox.${name}.enable'")
      (filter (name: config.${name}.apiKeyFromHost && !config.${name}.enable) (attrNames agents))
    ++ optional (guest != "debian" && config.packages.npm != [ ])
      "`agentbox.packages.npm' is for the Debian guest; use `agentbox.packages.extra'"
    ++ optional (guest != "host" && (config.sandbox.devShell != null || config.sandbox.devices != [ ]))
      "`agentbox.sandbox.*' is for lib.mkSandbox, not for a VM"
    ++ optional (guest == "host" && config.docker.enable) "`agentbox.docker.enable' needs a VM, not lib.mkSandbox";

  settings = config // {
    user = config.user // { shell = packageName config.user.shell; };
    packages = config.packages // { extra = map packageName config.packages.extra; };
    networking = config.networking // {
      allow = unique (config.networking.allow ++ packageSources.${guest} ++ enabledNames);
      ports = unique config.networking.ports;
    };
    environment = config.environment // {
      variables = mergeAttrs (map (agent: agent.environment or { }) enabled)
        // optionalAttrs (config.environment.editor != null) { EDITOR = config.environment.editor; }
        // config.environment.variables;
    };
    hostShares = unique (config.hostShares ++ map share (
      concatMap (agent: agent.files) (agentsWith "syncConfigFromHost")
      ++ optionals (config.docker.enable && config.docker.syncConfigFromHost) [ ".docker/config.json" ]
    ));
    secrets = mergeAttrs (map keySecret (agentsWith "apiKeyFromHost")) // config.secrets;
  };
in
{
  agents = enabled;
  settings =
    if problems == [ ] then settings
    else throw "agentbox: ${builtins.concatStringsSep "; " problems}";
}
