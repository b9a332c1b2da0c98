# lib.mkDebianVm: the manifest of a Debian guest, from builtins alone.
{ hostSystem, extraConfig ? { }, modules ? [ ] }:
let
  inherit (builtins) concatMap filter;
  inherit (import ../lib/util.nix) guestSystem isDerivation lines optional optionalString optionals shellQuote unique;

  config = import ../lib/eval.nix {
    guest = "debian";
    modules = [ extraConfig ] ++ modules;
    args = {
      inherit hostSystem;
      pkgs = throw "agentbox: the Debian guest has no `pkgs'; name apt packages as strings";
    };
  };
  inherit (import ../lib/settings.nix { guest = "debian"; inherit config; }) settings agents;
  inherit (settings) user development;
  inherit (settings.networking) ssh;
  etc = import ./etc.nix settings;

  aptName = package:
    if isDerivation package then throw "agentbox: the Debian guest takes apt names as strings, not the Nix package ${package.name}"
    else package;
  sorted = list: builtins.sort builtins.lessThan (unique list);

  installed = filter (agent: agent ? installer) agents;
  npm = settings.packages.npm ++ concatMap (agent: optional (agent ? npm) agent.npm) agents;
  # set-packages.sh adds what npm and Docker need, because only it knows the release of a used box.
  packages = map aptName config.packages.extra
    ++ optional (!builtins.elem user.shell [ "bash" "dash" "sh" ]) (aptName config.user.shell)
    ++ optional development.direnv.enable "direnv"
    ++ optional (installed != [ ]) "curl"
    ++ optionals settings.docker.enable [ "docker.io" "docker-compose" ];

  # Debian's name for wheel is sudo.
  groups = unique (map (group: if group == "wheel" then "sudo" else group) user.extraGroups
    ++ optional settings.docker.enable "docker");

  file = path: text: { inherit path text; mode = "0644"; };

  # A tool that only its maker's script installs is fetched on first use, as the user.
  launcher = agent: file "/usr/local/bin/${agent.command}" ''
    #!/bin/sh
    program=$HOME/.local/bin/${agent.command}
    [ -x "$program" ] || curl -fsSL ${shellQuote agent.installer} | bash >&2
    exec "$program" "$@"
  '' // { mode = "0755"; };

  # Each file is written whatever the options say, so that turning one off leaves nothing stale.
  files = [
    (file "/etc/profile.d/agentbox-options.sh" (etc.exports + optionalString development.direnv.enable ''
      export DIRENV_CONFIG=/etc/direnv
      case $-:''${BASH_VERSION:+bash}''${ZSH_VERSION:+zsh} in
          *i*:bash) eval "$(direnv hook bash)" ;;
          *i*:zsh) eval "$(direnv hook zsh)" ;;
      esac
    ''))
    (file "/etc/gitconfig" etc.gitconfig)
    (file "/etc/direnv/direnv.toml" (lines [ "[whitelist]" "prefix = ${builtins.toJSON development.direnv.whitelist}" ]))
    (file "/etc/nix/nix.conf" (optionalString development.nix.enableFlakes "experimental-features = nix-command flakes\n"))
    (file "/etc/sudoers.d/agentbox" (lines [ "Defaults !fqdn" "%sudo ALL=(ALL:ALL) NOPASSWD: ALL" ]) // { mode = "0440"; })
    (file "/etc/ssh/sshd_config.d/00-agentbox-options.conf" (lines ([
      "PermitRootLogin ${ssh.permitRootLogin}"
      "PasswordAuthentication ${if ssh.passwordAuth then "yes" else "no"}"
    ] ++ optional (!ssh.enable) "DenyUsers *")))
  ]
  # Debian's zsh does not read /etc/profile by itself.
  ++ optional (user.shell == "zsh") (file "/etc/zsh/zprofile" "emulate sh -c '. /etc/profile'\n")
  ++ map launcher installed;

  password = if builtins.elem user.hashedPassword [ null "" ] then "*" else user.hashedPassword;
in
(import ../lib/manifest.nix).build {
  system = guestSystem hostSystem;
  manifest = {
    backend = "vm";
    guest = "debian";
    inherit settings files;
    debian = { inherit (settings.debian) release; packages = sorted packages; npm = sorted npm; };
    activation = [
      ([ "/bin/sh" "-c" (builtins.readFile ./debian-user.sh) "debian-user" user.name user.home "/bin/${user.shell}" password ] ++ groups)
    ];
  };
}
