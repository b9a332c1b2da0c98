# scripts/fuzz builds this, with clang.
executable(
  'fuzz',
  run_command('find', '.', '-name', '*.c', check: true).stdout().split(),
  '../../guest/net/names.c',
  dependencies: [daemon, cc.find_library('resolv')],
  link_args: '-fsanitize=fuzzer',
  build_by_default: false,
)
