builtins.fromJSON (builtins.readFile ../agents.json)
