documents = get_option('datadir') / 'doc/penstock'
install_subdir('../docs', install_dir: documents, strip_directory: true)
install_data('../CHANGELOG.md', install_dir: documents)
install_data('penstock.yaml', '../examples/read_block.c', '../examples/poll_loop.c',
  install_dir: documents / 'examples',
)
install_data('monitoring/alerts.yaml', 'monitoring/dashboard.json',
  install_dir: get_option('datadir') / 'penstock/monitoring',
)
install_subdir('../examples/ansible', install_dir: documents / 'examples')
install_data('completion.bash',
  rename: 'penstock',
  install_dir: get_option('datadir') / 'bash-completion/completions',
)

# penstock@NAME is one of several servers on a machine. It differs only in these words.
# Without libsystemd, the server could never tell these units that it is ready.
if systemd.found()
  foreach unit, words : {
    'penstock.service': ['Penstock storage server', 'penstock', 'penstock'],
    'penstock@.service': ['Penstock storage server %i', '%i', 'penstock-%i'],
  }
    configure_file(
      input: 'penstock.service.in',
      output: unit,
      configuration: {
        'bindir': get_option('prefix') / get_option('bindir'),
        'description': words[0],
        'config_name': words[1],
        'state_name': words[2],
      },
      install_dir: 'lib/systemd/system',
    )
  endforeach
endif

# Pacemaker looks for agents only under /usr/lib/ocf, whatever the library directory is.
install_data('ocf/penstock', install_dir: 'lib/ocf/resource.d/penstock', install_mode: 'rwxr-xr-x')

install_data('after-upgrade', 'srp/srp-attach',
  install_dir: get_option('libexecdir') / 'penstock',
  install_mode: 'rwxr-xr-x',
)
install_data('srp/srp-targets.conf', install_dir: documents / 'examples')
configure_file(
  input: 'srp/penstock-srp-attach.service.in',
  output: 'penstock-srp-attach.service',
  configuration: {
    'libexecdir': get_option('prefix') / get_option('libexecdir'),
    'documents': get_option('prefix') / documents,
  },
  install_dir: 'lib/systemd/system',
)

# The pages are made from the program's help and from docs/, so each fact is written once.
if find_program('scdoc', required: false).found() and meson.can_run_host_binaries()
  foreach page, source : {
    'penstock.1': programs[0],
    'nbdkit-penstock-plugin.1': files('../docs/guide/nbdkit.md'),
    'libpenstock.3': files('../docs/reference/library.md'),
    'penstock.yaml.5': files('../docs/reference/configuration.md'),
  }
    custom_target(page,
      output: page,
      input: source,
      command: [find_program('manual'), page, '@INPUT@', get_option('prefix') / documents],
      capture: true,
      install: true,
      install_dir: get_option('mandir') / 'man' + page.split('.')[-1],
    )
  endforeach
endif
