# What the type descriptions of options.nix mean, for the readers that have no nixpkgs.
let
  inherit (builtins) concatStringsSep isString match toJSON;
  util = import ./util.nix;
in
rec {
  isOption = node: builtins.isString (node.doc or null);

  describe = type: {
    bool = "boolean";
    int = "integer from ${toString type.min} to ${toString type.max}";
    number = "number from ${toString type.min} to ${toString type.max}";
    str = type.name;
    lines = "shell text";
    package = "package";
    enum = "one of ${concatStringsSep ", " (map toJSON type.values)}";
    null = "null or ${describe type.of}";
    list = "list of ${describe type.of}";
    attrs = "attribute set of ${describe type.of}";
    record = "{ ${concatStringsSep ", " (builtins.attrNames type.fields)} }";
  }.${type.kind};

  # Looks at the value's outermost layer only.
  accepts = type: value: {
    bool = builtins.isBool value;
    int = builtins.isInt value && value >= type.min && value <= type.max;
    number = (builtins.isInt value || builtins.isFloat value) && value >= type.min && value <= type.max;
    str = isString value && match type.pattern value != null;
    lines = isString value;
    package = util.isDerivation value || isString value && match "[A-Za-z0-9_][A-Za-z0-9_.+:=~-]*" value != null;
    enum = builtins.elem value type.values;
    null = value == null || accepts type.of value;
    list = builtins.isList value;
    attrs = builtins.isAttrs value;
    record = builtins.isAttrs value;
  }.${type.kind};

  defaultOf = option: context:
    if builtins.isFunction option.default then option.default context else option.default;
}
