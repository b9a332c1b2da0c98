# The text of the files that both VM guests have in /etc.
settings:
let
  inherit (import ../lib/util.nix) lines mapAttrsToList shellQuote;
  inherit (settings) development;
  gitQuote = text: "\"${builtins.replaceStrings [ "\\" "\"" ] [ "\\\\" "\\\"" ] text}\"";
in
{
  exports = lines (mapAttrsToList (name: value: "export ${name}=${shellQuote value}") settings.environment.variables);
  gitconfig = lines ([ "[safe]" ] ++ map (path: "\tdirectory = ${gitQuote path}") development.git.safeDirectories);
}
