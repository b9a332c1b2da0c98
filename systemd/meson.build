unit_dir = 'lib/systemd/user'
configure_file(
  input: 'agentboxd.service.in',
  output: 'agentboxd.service',
  configuration: {'agentboxd': get_option('prefix') / get_option('bindir') / 'agentboxd'},
  install_dir: unit_dir,
)
install_data('agentboxd.socket', install_dir: unit_dir)

# `agentbox service install` writes the same units, for wherever the programs lie.
unit_texts = {}
foreach name, path : {'SERVICE_UNIT': 'agentboxd.service.in', 'SOCKET_UNIT': 'agentboxd.socket'}
  unit_texts += {name: '"' + '\\n'.join(import('fs').read(path).split('\n')) + '"'}
endforeach
configure_file(output: 'units.h', configuration: unit_texts)
