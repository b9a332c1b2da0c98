# This folder is the flake that the daemon supplies as the input `agentbox`.
install_subdir('.', install_dir: get_option('datadir') / 'agentbox' / 'nix', strip_directory: true,
  exclude_files: ['meson.build'])
