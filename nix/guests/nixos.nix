# nixosModules.default: the agentbox.* options and their effect on a NixOS guest.
{ config, lib, pkgs, ... }:
let
  cfg = config.agentbox;
  inherit (import ../lib/settings.nix { guest = "nixos"; config = cfg; }) settings agents;
  etc = import ./etc.nix settings;
  package = import ../lib/package.nix pkgs;

  # A tool that nixpkgs lacks is fetched from npm on first use.
  agentPackage = agent:
    if agent ? nixpkgs then package agent.nixpkgs
    else pkgs.writeShellScriptBin agent.command ''
      PATH=$PATH:${pkgs.nodejs}/bin exec npx --yes ${agent.npm} "$@"
    '';
in
{
  imports = [ ./nixos-boot.nix ];

  options.agentbox = import ../lib/nixos-options.nix { inherit lib; config = cfg; };

  config = {
    system.build.agentboxSettings = settings;
    system.stateVersion = lib.mkDefault "25.11";
    networking.hostName = lib.mkDefault cfg.vm.hostname;

    users = {
      mutableUsers = false;
      allowNoPasswordLogin = true;
      users.${cfg.user.name} = {
        isNormalUser = true;
        uid = 1000;
        inherit (cfg.user) home;
        extraGroups = cfg.user.extraGroups ++ lib.optional cfg.docker.enable "docker";
        shell = if cfg.user.shell == "bash" then pkgs.bashInteractive else package cfg.user.shell;
        hashedPassword = if builtins.elem cfg.user.hashedPassword [ null "" ] then "*" else cfg.user.hashedPassword;
      };
    };
    security.sudo.wheelNeedsPassword = lib.mkDefault false;

    services.openssh = {
      inherit (cfg.networking.ssh) enable;
      settings = {
        PermitRootLogin = cfg.networking.ssh.permitRootLogin;
        PasswordAuthentication = cfg.networking.ssh.passwordAuth;
        KbdInteractiveAuthentication = false;
      };
    };

    environment = {
      systemPackages = [ pkgs.git pkgs.curl pkgs.vim ]
        ++ map package cfg.packages.extra
        ++ map agentPackage agents
        ++ lib.optional cfg.docker.enable pkgs.docker-compose;
      # Not environment.variables, whose values the shell would expand.
      extraInit = etc.exports + ''
        # The daemon's, with the placeholders of secrets.
        if [ -r /etc/profile.d/agentbox-net.sh ]; then . /etc/profile.d/agentbox-net.sh; fi
      '';
      etc.gitconfig = lib.mkIf (!config.programs.git.enable) { text = etc.gitconfig; };
    };

    programs = {
      git.config.safe.directory = cfg.development.git.safeDirectories;
      zsh.enable = lib.mkIf (settings.user.shell == "zsh") true;
      fish.enable = lib.mkIf (settings.user.shell == "fish") true;
      direnv = lib.mkIf cfg.development.direnv.enable {
        enable = true;
        settings.whitelist.prefix = cfg.development.direnv.whitelist;
      };
    };

    nix.settings.experimental-features = lib.mkIf cfg.development.nix.enableFlakes [ "nix-command" "flakes" ];
    virtualisation.docker.enable = lib.mkIf cfg.docker.enable true;
  };
}
