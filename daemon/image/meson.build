install_subdir('debian', strip_directory: true, install_dir: get_option('datadir') / 'agentbox/image')
