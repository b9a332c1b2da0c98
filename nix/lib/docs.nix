# The generated tables of docs/configuration.md: nix eval --raw --file nix/lib/docs.nix options
let
  inherit (builtins) concatLists concatStringsSep toJSON;
  util = import ./util.nix;
  types = import ./types.nix;
  agents = import ./agents.nix;
  declared = import ./options.nix;

  row = cells: "| ${concatStringsSep " | " cells} |";
  table = header: rows: util.lines (map row ([ header (map (_: "---") header) ] ++ rows));
  code = words: concatStringsSep ", " (map (word: "`${word}`") words);

  default = option:
    option.shown or (
      if !option ? default then "required"
      else if builtins.isList option.default then "`[ ${concatStringsSep "" (map (x: toJSON x + " ") option.default)}]`"
      else if builtins.isAttrs option.default then "`{ }`"
      else "`${toJSON option.default}`"
    );

  rows = prefix: group: concatLists (util.mapAttrsToList
    (name: node:
      let
        path = prefix + name;
        fields = node.type.of.fields or null;
        isList = node.type.kind == "list";
        type = if fields == null then types.describe node.type else if isList then "list" else "attribute set";
      in
      if !types.isOption node then rows "${path}." node
      else [ [ "`${path}`" type (default node) node.doc ] ]
        ++ util.optionals (fields != null) (rows "${path}.${if isList then "*" else "<NAME>"}." fields))
    group);
in
{
  options = table [ "Option" "Type" "Default" "Meaning" ]
    (rows "" (removeAttrs declared (builtins.attrNames agents)));

  agents = table [ "Tool" "Command" "Key variable" "Hosts allowed" "Files copied from the host's home" ]
    (util.mapAttrsToList
      (name: agent: map code [ [ name ] [ agent.command ] [ agent.key.variable ] agent.hosts agent.files ])
      agents);
}
