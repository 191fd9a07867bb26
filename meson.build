project('penstock', 'c',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>= 0.56',
  default_options: [
    'c_std=c17',
    'buildtype=debugoptimized',
    'warning_level=2',
    'b_asneeded=true',
    'b_pie=true',
  ],
)

sanitised = get_option('b_sanitize') != 'none'

add_project_arguments(
  '-D_GNU_SOURCE',
  '-DPENSTOCK_VERSION="@0@"'.format(meson.project_version()),
  '-fvisibility=hidden',
  '-ffunction-sections',
  '-fdata-sections',
  '-fstack-protector-strong',
  '-fstack-clash-protection',
  language: 'c',
)
add_project_link_arguments('-Wl,--gc-sections', '-Wl,-z,relro,-z,now', language: 'c')

# The fortified string functions bypass the sanitisers' own checks, and need the optimiser.
if sanitised
  add_project_arguments('-fno-sanitize-recover=all', '-fno-omit-frame-pointer', language: 'c')
  # Ceph throws exceptions, which ASan can follow only if the C++ library is there from the start.
  add_project_link_arguments('-Wl,--no-as-needed,-l:libstdc++.so.6,--as-needed', language: 'c')
elif get_option('optimization') != '0'
  add_project_arguments('-U_FORTIFY_SOURCE', '-D_FORTIFY_SOURCE=2', language: 'c')
endif

# Everything that ships is compiled with these; tests get -Wall -Wextra alone.
source_arguments = [
  '-Wshadow',
  '-Wmissing-prototypes',
  '-Wstrict-prototypes',
  '-Wformat-security',
  '-Wvla',
]
# The sanitisers' checks hide value ranges from GCC, which then reports sound conversions.
if not sanitised
  source_arguments += '-Wconversion'
endif

include_roots = include_directories('src', 'include')

core_libraries = [
  dependency('jansson'),
  dependency('libcrypto', version: '>= 3.0'),
  dependency('libibverbs'),
  dependency('libisal'),
  dependency('libmicrohttpd', version: '>= 0.9.71'),
  dependency('librdmacm'),
  dependency('liburing', version: '>= 2.1'),
  dependency('threads'),
  dependency('yaml-0.1'),
  meson.get_compiler('c').find_library('m'),
]

# Ceph's libraries are loaded only when a disk needs them, so building takes just their headers.
has_rbd = meson.get_compiler('c').has_header('rbd/librbd.h', required: get_option('rbd'))

systemd = dependency('libsystemd', required: false)
if systemd.found()
  core_libraries += declare_dependency(dependencies: systemd, compile_args: '-DHAVE_LIBSYSTEMD')
endif

core_sources = []
foreach layer : [
  'base', 'store', 'rdma', 'block', 'scsi', 'rpc', 'iscsi', 'srp', 'nvme', 'nfs', 'client',
  'config', 'server',
]
  subdir('src' / layer)
endforeach

core_library = static_library('core', core_sources,
  c_args: source_arguments,
  include_directories: include_roots,
  dependencies: core_libraries,
  pic: true,
)
core_dependency = declare_dependency(
  link_with: core_library,
  include_directories: include_roots,
  dependencies: core_libraries,
)

# The program is defined here so that it lands at the top of the build directory.
cli_sources = []
subdir('src/cli')
programs = []
if cli_sources.length() > 0
  programs += executable('penstock', cli_sources,
    c_args: source_arguments,
    dependencies: core_dependency,
    install: true,
  )
endif

# The library takes from the core only what its public functions reach.
symbol_versions = meson.current_source_dir() / 'src/client/libpenstock.map'
client_library = shared_library('penstock',
  objects: core_library.extract_objects(public_sources),
  dependencies: core_dependency,
  link_args: '-Wl,--version-script=' + symbol_versions,
  link_depends: symbol_versions,
  version: meson.project_version(),
  install: true,
)
client_dependency = declare_dependency(link_with: client_library, include_directories: 'include')
programs += client_library
install_headers('include/penstock.h')
import('pkgconfig').generate(
  name: 'penstock',
  description: 'Client for iSCSI, iSER, SRP, NVMe and NFS, over RDMA and TCP',
  libraries: ['-L${libdir}', '-lpenstock'],
)

foreach name : ['read_block', 'poll_loop']
  programs += executable(name, 'examples' / name + '.c',
    c_args: source_arguments,
    dependencies: client_dependency,
  )
endforeach

nbdkit = dependency('nbdkit', required: get_option('nbdkit'))
if nbdkit.found()
  programs += shared_module('nbdkit-penstock-plugin', 'src/nbdkit/plugin.c',
    name_prefix: '',
    c_args: source_arguments,
    dependencies: [client_dependency, nbdkit, dependency('threads')],
    install: true,
    install_dir: get_option('libdir') / 'nbdkit/plugins',
    install_rpath: get_option('prefix') == '/usr' ? '' : '$ORIGIN/../..',
  )
endif

subdir('bench')

if get_option('tests')
  subdir('tests')
else
  subdir('packaging')
endif
