# What can be checked in a build sandbox, which has no room for boxes.
{ pkgs, agentbox }:
{
  unit-tests = agentbox.overrideAttrs { doCheck = true; nativeCheckInputs = [ pkgs.git ]; };

  installed = pkgs.runCommand "agentbox-installed" { nativeBuildInputs = [ agentbox pkgs.file pkgs.mandoc ]; } ''
    export HOME=$TMPDIR XDG_RUNTIME_DIR=$TMPDIR
    agentbox daemon status --json | grep -F ${agentbox}/share/agentbox
    agentbox daemon stop
    file ${agentbox}/libexec/agentbox/agentbox-guest | grep -F static
    mandoc -T lint -W error ${agentbox}/share/man/man1/*
    touch $out
  '';
}
