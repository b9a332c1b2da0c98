{ packageOf }:
{ config, lib, pkgs, ... }:
let
  cfg = config.services.agentbox;

  # One quoted word of a unit file, in which % is no specifier.
  assignment = name: value: builtins.replaceStrings [ "%" ] [ "%%" ] (builtins.toJSON "${name}=${value}");
in
{
  options.services.agentbox = {
    enable = lib.mkEnableOption "agentbox, with its daemon as a systemd user service";

    package = lib.mkOption {
      type = lib.types.package;
      default = packageOf pkgs;
      defaultText = "the package of the agentbox flake";
      description = "The agentbox package.";
    };

    environment = lib.mkOption {
      type = lib.types.attrsOf lib.types.str;
      default = { };
      example = { AGENTBOX_LIBVIRT_URI = "qemu:///session"; };
      description = "Variables for the daemon.";
    };
  };

  config = lib.mkIf cfg.enable {
    home.packages = [ cfg.package ];

    services.agentbox.environment = lib.mapAttrs (_: lib.mkDefault) {
      PATH = lib.concatStringsSep ":" [
        "/run/wrappers/bin"
        "${config.home.profileDirectory}/bin"
        "/nix/var/nix/profiles/default/bin"
        "/run/current-system/sw/bin"
        "/usr/local/bin:/usr/bin:/bin"
      ];
      XDG_STATE_HOME = toString config.xdg.stateHome;
      XDG_CACHE_HOME = toString config.xdg.cacheHome;
    };

    # The package's own units, so that they are written once; a drop-in adds the variables.
    xdg.configFile =
      let unit = name: { source = "${cfg.package}/share/systemd/user/${name}"; };
      in {
        "systemd/user/agentboxd.service" = unit "agentboxd.service";
        "systemd/user/agentboxd.socket" = unit "agentboxd.socket";
        "systemd/user/default.target.wants/agentboxd.service" = unit "agentboxd.service";
        "systemd/user/sockets.target.wants/agentboxd.socket" = unit "agentboxd.socket";
        "systemd/user/agentboxd.service.d/environment.conf".text = ''
          [Service]
          Environment=${toString (lib.mapAttrsToList assignment cfg.environment)}
        '';
      };
  };
}
