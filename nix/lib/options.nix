# Every agentbox.* option, declared once. nixos-options.nix, eval.nix and docs.nix each read this data.
#
# An option is { type; default; doc; }. A default that depends on other options or on the guest is a
# function of { config, guest }, and `shown` words it for the docs.
let
  agents = import ./agents.nix;

  bool = { kind = "bool"; };
  int = min: max: { kind = "int"; inherit min max; };
  number = min: max: { kind = "number"; inherit min max; };
  text = { kind = "str"; pattern = ".*"; name = "string"; };
  matching = name: pattern: { kind = "str"; inherit name pattern; };
  script = { kind = "lines"; };
  package = { kind = "package"; };
  enum = values: { kind = "enum"; inherit values; };
  nullOr = of: { kind = "null"; inherit of; };
  listOf = of: { kind = "list"; inherit of; };
  attrsOf = key: of: { kind = "attrs"; inherit key of; };
  record = fields: { kind = "record"; inherit fields; };

  line = matching "one-line string" "[^\n\r]+";
  absolute = matching "absolute path" "(/[^\n\r:/]+)+/?";
  relative = matching "relative path" "[^/~\n\r][^\n\r]*";
  account = matching "account name" "[a-z_][a-z0-9_-]{0,31}";
  variable = matching "variable name" "[A-Za-z_][A-Za-z0-9_]*";
  destination = matching "host, address or preset" "[][A-Za-z0-9*_.:/-]+";
  port = int 1 65535;

  option = type: default: doc: { inherit type default doc; };
  required = type: doc: { inherit type doc; };
  derived = type: shown: default: doc: { inherit type default doc shown; };
  fitted = type: shown: derived (nullOr type) "${shown}, less on a small host" null;

  agentOptions = _: agent: {
    enable = option bool false "Installs ${agent.title} (`${agent.command}`) and allows its API.";
    syncConfigFromHost = option bool false "Copies in its settings and login, never transcripts.";
    apiKeyFromHost = option bool false "Makes the host's `${agent.key.variable}` a secret of the box.";
  };
in
builtins.mapAttrs agentOptions agents // {
  vm = {
    hostname = option (matching "host name" "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?") "dev-vm"
      "The box's host name.";
    cores = fitted (int 1 1024) "4" "Virtual CPUs.";
    memorySize = fitted (int 128 16777216) "8192" "Memory, in MiB.";
    diskSize = fitted (int 256 67108864) "50000" "Disk size, in MiB. Only what is written takes space.";
    accel = option (enum [ "auto" "kvm" "tcg" ]) "auto" "`auto` takes KVM where it works, else emulation.";
    idleSuspendMinutes = option (number 0 525600) 15 "Suspends an idle box after this long; 0 for never.";
  };

  debian.release = derived (nullOr (enum [ "bookworm" "trixie" ]))
    "bookworm, or trixie for an agent that needs its Node.js"
    ({ config, ... }: builtins.foldl' (release: agent: agent.debianRelease or release) null
      (map (name: agents.${name}) (builtins.filter (name: config.${name}.enable) (builtins.attrNames agents))))
    "The Debian guest's release.";

  user = {
    name = option account "dev" "The account that commands run as (uid 1000).";
    home = derived absolute "`/home/<name>`" ({ config, ... }: "/home/${config.user.name}") "Its home folder.";
    extraGroups = option (listOf account) [ "wheel" ] "Its groups. `wheel` gives sudo with no password.";
    shell = option package "bash" "Its login shell, which is installed if need be.";
    hashedPassword = option (nullOr (matching "password hash" "[^:\n\r]*")) null
      "Its password, as `mkpasswd` prints it. With none, no password logs in.";
  };

  networking = {
    mode = option (enum [ "allowlist" "none" "open" ]) "allowlist"
      "What the box may reach: what `allow` names, nothing, or every public address.";
    allow = option (listOf destination) [ ]
      "`host`, `*.domain`, `host:port`, addresses, ranges and presets. The guest's package source and the APIs of enabled agents are implied.";
    ports = option (listOf port) [ ] "Guest ports to open on the host's 127.0.0.1.";
    hostPorts = option (listOf port) [ ] "Ports of the host's loopback that the box may reach.";
    ssh = {
      enable = option bool true "Accepts SSH logins.";
      permitRootLogin = option (enum [ "no" "yes" "prohibit-password" "without-password" "forced-commands-only" ])
        "no" "OpenSSH's `PermitRootLogin`.";
      passwordAuth = option bool false "Accepts `user.hashedPassword` besides the box's key.";
    };
  };

  packages = {
    extra = option (listOf package) [ ]
      "Packages to install: apt names on Debian, else Nix packages or their names in nixpkgs.";
    npm = option (listOf (matching "npm package" "(@[a-z0-9._-]+/)?[a-z0-9][a-z0-9._-]*(@[A-Za-z0-9.^~_-]+)?")) [ ]
      "npm packages to install globally, on Debian.";
  };

  environment = {
    editor = derived (nullOr line) "`\"vim\"` on NixOS, else `null`"
      ({ guest, ... }: if guest == "nixos" then "vim" else null) "The value of `EDITOR`.";
    variables = option (attrsOf variable text) { } "Variables for every command and login, taken literally.";
  };

  development = {
    nix.enableFlakes = option bool true "Turns on flakes for Nix inside the box.";
    direnv = {
      enable = derived bool "`true` on NixOS, else `false`" ({ guest, ... }: guest == "nixos")
        "Installs direnv and hooks it into interactive shells.";
      whitelist = derived (listOf line) "the project" ({ config, ... }: [ config.project.destPath ])
        "Folders whose `.envrc` needs no `direnv allow`.";
    };
    git.safeDirectories = derived (listOf line) "the project, and `\"*\"`"
      ({ config, ... }: [ config.project.destPath "*" ]) "Git's `safe.directory` entries.";
  };

  hostShares = option
    (listOf (record {
      tag = option (nullOr text) null "A label; it has no effect.";
      hostPath = required relative "A file or folder, relative to the host's home.";
      dest = derived relative "`hostPath`" ({ config, ... }: config.hostPath) "Relative to the box's home.";
      mode = option (matching "octal mode" "[0-7]{3,4}") "700" "The mode of a folder.";
      fileOverrides = option (listOf (matching "`name:mode`" "[^\n\r]+:[0-7]{3,4}")) [ ]
        "Modes of single files in it.";
    })) [ ] "Copied into the box at each start; skipped if absent.";

  mounts = option
    (listOf (record {
      hostPath = required line "A host folder: absolute, under `~/`, or relative to the project.";
      dest = required absolute "Where it appears in the box.";
      writable = option bool false "Lets the box write to it.";
    })) [ ] "Host folders shared live, for data and models.";

  project = {
    destPath = derived absolute "`<home>/project`" ({ config, ... }: "${config.user.home}/project")
      "Where the project lies in the box.";
    marker = option (nullOr relative) null "A file that the project must hold.";
    validateMarker = option bool true "Fails `up` when the marker is missing.";
    source = {
      type = option (enum [ "copy" "git" "mount" ]) "copy" "How the project gets into the box.";
      path = option (nullOr line) null "The host folder, when it is not the project's own.";
      required = option bool true "Fails `up` when the source cannot be set up.";
      refresh = derived (enum [ "live" "if-missing" "always" ]) "`\"live\"`; `\"if-missing\"` for `git`"
        ({ config, ... }: if config.project.source.type == "git" then "if-missing" else "live")
        "When the source is brought up to date: before each command, once, or at each start.";
      git = {
        url = option (nullOr line) null "The repository, cloned on the host with your credentials.";
        ref = option (nullOr line) null "A branch, tag or commit; else the default branch.";
        shallow = option bool false "Clones only the last `depth` commits.";
        depth = option (int 1 2147483647) 1 "The depth of a shallow clone.";
      };
      copy = {
        excludePatterns = option (listOf line) [ ] "Patterns to keep out, besides what git ignores.";
        includeIgnored = option (listOf line) [ ] "Patterns of git-ignored files to let in.";
      };
      mount.writableGit = option bool false "Lets the box write to the host's `.git`, hooks included.";
    };
  };

  docker = {
    enable = option bool false "Runs a Docker engine that the user reaches without sudo.";
    syncConfigFromHost = option bool false "Copies in `~/.docker/config.json`.";
  };

  hooks = {
    postCreate = option script "" "Runs in the project once, when the box is new.";
    postStart = option script "" "Runs in the project at each start.";
  };
  checks = option (attrsOf line script) { } "Named commands that `agentbox check` runs.";

  secrets = option
    (attrsOf variable (record {
      hosts = required (listOf destination) "The hosts whose requests get the value.";
      env = option (nullOr variable) null "The host variable that holds the value.";
      file = option (nullOr line) null "The host file that holds it, as a string.";
    })) { } "Values that the box can use and never sees.";

  sandbox = {
    devShell = option (nullOr (matching "dev shell name" "[A-Za-z0-9_][A-Za-z0-9_-]*")) null
      "Runs commands in this dev shell of the project's root flake, such as `\"default\"`.";
    devices = option (listOf (matching "path under /dev" "/dev(/[A-Za-z0-9_*][A-Za-z0-9_.:*-]*)+")) [ ]
      "Host devices to pass into a bubblewrap box.";
  };
}
