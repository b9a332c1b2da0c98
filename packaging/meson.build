datadir = get_option('datadir')
install_man('agentboxd.1')
install_data('../LICENSE', install_dir: datadir / 'doc/agentbox')
install_subdir('../docs', install_dir: datadir / 'doc/agentbox', strip_directory: true)

# The client prints these from its table of commands, which a cross build cannot ask it to do.
printed = {
  'agentbox.1': [['manual'], get_option('mandir') / 'man1'],
  'agentbox': [['completions', 'bash'], datadir / 'bash-completion/completions'],
  '_agentbox': [['completions', 'zsh'], datadir / 'zsh/site-functions'],
  'agentbox.fish': [['completions', 'fish'], datadir / 'fish/vendor_completions.d'],
}
if meson.can_run_host_binaries()
  foreach name, how : printed
    custom_target(
      'print ' + name,
      output: name,
      command: [agentbox, how[0]],
      capture: true,
      install: true,
      install_dir: how[1],
    )
  endforeach
endif
