project(
  'agentbox',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=0.61',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized', 'b_pie=true'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  cc.get_supported_arguments(
    '-Wshadow',
    '-Wstrict-prototypes',
    '-Wmissing-prototypes',
    '-Wvla',
    '-Wno-missing-field-initializers',
    '-fstack-protector-strong',
    '-fstack-clash-protection',
  ),
  language: 'c',
)

data_dir = get_option('datadir') / 'agentbox'
libexec_dir = get_option('libexecdir') / 'agentbox'
configure_file(
  output: 'config.h',
  configuration: {
    'VERSION': '"@0@"'.format(meson.project_version()),
    'DATA_DIR': '"@0@"'.format(data_dir),
    'LIBEXEC_DIR': '"@0@"'.format(libexec_dir),
  },
)
root = include_directories('.')

json_c = dependency('json-c', include_type: 'system')
threads = dependency('threads')
daemon_libraries = [json_c, threads, cc.find_library('http_parser')]
daemon_libraries += dependency('libvirt', version: '>=8.3', include_type: 'system')
foreach name : ['libuv', 'libssh', 'libxml-2.0', 'libcrypto', 'libssl', 'libsystemd', 'libarchive', 'libseccomp']
  daemon_libraries += dependency(name, include_type: 'system')
endforeach

# Each program is every C file under its folder; run `meson setup --reconfigure` after adding one.
sources = {}
foreach folder : ['proto', 'guest', 'client', 'daemon']
  found = run_command('find', folder, '-name', '*.c', '!', '-path', 'daemon/main.c', check: true)
  sources += {folder: files(found.stdout().strip().split('\n'))}
endforeach

proto = declare_dependency(
  link_with: static_library('proto', sources['proto'], dependencies: json_c),
  include_directories: root,
  dependencies: json_c,
)

# Linked whole, because nothing refers by name to the rows of its tables.
daemon_core = static_library('daemon', sources['daemon'], dependencies: [proto, daemon_libraries])
daemon = declare_dependency(link_whole: daemon_core, dependencies: [proto, daemon_libraries])
agentboxd = executable('agentboxd', 'daemon/main.c', dependencies: daemon, install: true)
agentbox = executable('agentbox', sources['client'], dependencies: [proto, threads], install: true)

if get_option('guest') == ''
  # Static, so that one file runs in every guest; that rules out the sanitizers.
  guest = executable(
    'agentbox-guest',
    sources['guest'],
    sources['proto'],
    dependencies: dependency('json-c', static: true, include_type: 'system'),
    c_args: ['-fno-sanitize=all', '-O2', '-ffunction-sections', '-fdata-sections'],
    link_args: ['-static', '-fno-sanitize=all', '-Wl,--gc-sections', '-Wl,--strip-debug'],
    pie: false,
    override_options: ['b_pie=false'],
    install: true,
    install_dir: libexec_dir,
  )
else
  install_data(get_option('guest'), install_dir: libexec_dir, install_mode: 'rwxr-xr-x')
endif

# Programs that run from the build folder find their data files through these links.
data_folders = {'nix': 'nix', 'image': 'daemon/image/debian'}
run_command('mkdir', '-p', meson.current_build_dir() / 'data', check: true)
foreach name, folder : data_folders
  run_command('ln', '-sfn', meson.current_source_dir() / folder, meson.current_build_dir() / 'data' / name, check: true)
endforeach

subdir('daemon/image')
subdir('confine')
subdir('nix')
subdir('integrations')
subdir('systemd')
subdir('packaging')
if get_option('tests')
  subdir('tests/unit')
  subdir('tests/fuzz')
endif
