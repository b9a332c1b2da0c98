cmocka = dependency('cmocka', include_type: 'system')
foreach source : run_command('find', '.', '-name', 'test-*.c', check: true).stdout().split()
  name = source.split('/')[-1].split('.')[0]
  test(name, executable(name, source, dependencies: [daemon, cmocka]), protocol: 'tap', env: ['CMOCKA_MESSAGE_OUTPUT=TAP'])
endforeach

# For tests/e2e/test_domain.py.
executable('print-domain', 'print-domain.c', dependencies: daemon)
