# Evaluates modules against options.nix with builtins alone, as the NixOS module system would: imports,
# function modules, mkIf, mkMerge and priorities; lists and shell text join, other values must agree.
#
# A definition is { value; at; priority; }, where `at` is the user's "file:line" or null.
{ guest, modules, args ? { } }:
let
  inherit (builtins) attrNames concatMap concatStringsSep elem filter head isAttrs mapAttrs;
  util = import ./util.nix;
  types = import ./types.nix;

  override = priority: content: { _type = "override"; inherit priority content; };
  lib = {
    inherit (util) optional optionals optionalAttrs optionalString;
    mkIf = condition: content: { _type = "if"; inherit condition content; };
    mkMerge = contents: { _type = "merge"; inherit contents; };
    mkForce = override 50;
    mkDefault = override 1000;
  };

  fail = def: message: throw "${message}${util.optionalString (def.at != null) ", at ${def.at}"}";
  nameOf = path: "`${concatStringsSep "." path}'";
  show = value:
    if builtins.isPath value then "a path (write it as a string)"
    else if elem (builtins.typeOf value) [ "set" "list" "lambda" ] then "a ${builtins.typeOf value}"
    else builtins.toJSON value;

  child = def: name:
    let position = builtins.unsafeGetAttrPos name def.value;
    in def // {
      value = def.value.${name};
      at = if position == null then def.at else "${position.file}:${toString position.line}";
    };
  children = defs: name: map (def: child def name) (filter (def: def.value ? ${name}) defs);

  # `onIf` is how a condition is met: at once for an option, and passed down for a group of options, so that
  # a condition may read `config`.
  unwrap = onIf: def:
    let
      inherit (def) value;
      inner = content: unwrap onIf (def // { value = content; });
    in
    {
      "if" = onIf value.condition (inner value.content);
      merge = concatMap inner value.contents;
      override = unwrap onIf (def // { value = value.content; inherit (value) priority; });
    }.${value._type or ""} or [ def ];
  leafDefs = defs:
    let
      live = concatMap (def: util.optionals (def.enabled or true) (unwrap util.optionals def)) defs;
      best = builtins.foldl' (a: def: if def.priority < a then def.priority else a) 9999 live;
    in
    map (def: def // { priority = 100; }) (filter (def: def.priority == best) live);
  groupDefs = concatMap (unwrap (condition: map (def: def // { enabled = (def.enabled or true) && condition; })));

  evalValue = path: type: defs:
    let
      wrong = filter (def: !types.accepts type def.value) defs;
      first = head defs;
      other = filter (def: def.value != first.value) defs;
      element = def: value: evalValue path type.of [ (def // { inherit value; }) ];
      entry = name:
        if types.accepts type.key name then evalValue (path ++ [ name ]) type.of (leafDefs (children defs name))
        else fail (head (children defs name)) "${builtins.toJSON name} in ${nameOf path} is not a valid ${type.key.name}";
      fields = evalGroup fields path type.fields defs;
    in
    if wrong != [ ] then
      fail (head wrong) "The option ${nameOf path} takes ${types.describe type}, but is ${show (head wrong).value}"
    else {
      list = concatMap (def: map (element def) def.value) defs;
      attrs = util.genAttrs (concatMap (def: attrNames def.value) defs) entry;
      record = builtins.seq (checkNames path type.fields defs) fields;
      lines = concatStringsSep "\n" (map (def: def.value) defs);
    }.${type.kind} or (
      if other == [ ] then first.value
      else fail (head other) "The option ${nameOf path} is both ${show first.value} and ${show (head other).value}"
    );

  evalGroup = scope: path: declared: defs: mapAttrs
    (name: node:
      let
        here = path ++ [ name ];
        given = leafDefs (children defs name);
      in
      if !types.isOption node then evalGroup scope here node (groupDefs (children defs name))
      else if given != [ ] then evalValue here node.type given
      else if node ? default then types.defaultOf node { config = scope; inherit guest; }
      else fail (head defs) "The option ${nameOf here} has no value")
    declared;

  checkNames = path: declared: defs:
    let
      known = concatStringsSep ", " (attrNames declared);
      hint = if path == [ ] then "this guest is not NixOS, and takes only `agentbox.*'" else "${nameOf path} has: ${known}";
      checkName = def: name:
        if !declared ? ${name} then fail (child def name) "The option ${nameOf (path ++ [ name ])} does not exist (${hint})"
        else types.isOption declared.${name}
          || checkNames (path ++ [ name ]) declared.${name} (groupDefs [ (child def name) ]);
      checkDef = def:
        if isAttrs def.value then builtins.all (checkName def) (attrNames def.value)
        else fail def "${nameOf path} is a group of options (${known}), but is set to ${show def.value}";
    in
    builtins.all checkDef defs;

  load = depth: module:
    if depth > 100 then throw "agentbox: modules import each other more than 100 deep"
    else if builtins.isFunction module then load (depth + 1) (module (args // { inherit config lib; }))
    else if builtins.isPath module || builtins.isString module then load (depth + 1) (import module)
    else if !isAttrs module then throw "agentbox: a module is an attribute set, a function or a path, not ${show module}"
    else
      let def = { value = module; at = null; priority = 100; };
      in concatMap (load (depth + 1)) (module.imports or [ ])
        ++ children [ def ] "config"
        ++ [ (def // { value = removeAttrs module [ "imports" "config" "_file" ]; }) ];

  declared.agentbox = import ./options.nix;
  defs = groupDefs (concatMap (load 0) modules);
  config = evalGroup config.agentbox [ ] declared defs;
in
builtins.seq (checkNames [ ] declared defs) config.agentbox
