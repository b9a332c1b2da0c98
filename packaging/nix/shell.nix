{ mkShell, agentbox, clang-tools, openssh, python3, shellcheck }:
mkShell {
  inputsFrom = [ agentbox ];
  packages = agentbox.tools ++ [
    clang-tools
    openssh
    shellcheck
    (python3.withPackages (python: [ python.flake8 python.mypy python.pytest python.pytest-xdist ]))
  ];
  # The static helper is built apart: meson setup build -Dguest=$AGENTBOX_GUEST
  AGENTBOX_GUEST = "${agentbox.guest}/bin/agentbox-guest";
}
