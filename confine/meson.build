executable(
  'agentbox-confine',
  ['main.c', 'guard.c', 'keeper.c', 'modes.c'],
  dependencies: [proto, dependency('libseccomp', include_type: 'system')],
  install: true,
  install_dir: libexec_dir,
)

# The daemon looks for it beside agentbox-guest, in the build folder too.
run_command('ln', '-sfn', 'confine/agentbox-confine', meson.project_build_root() / 'agentbox-confine', check: true)
