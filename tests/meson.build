test_arguments = ['-Wno-unused-parameter', '-Wno-sign-compare', '-Wno-missing-field-initializers']
# Tests wait for variables that callbacks change.
test_arguments += meson.get_compiler('c').get_supported_arguments('-Wno-for-loop-analysis')
test_base = declare_dependency(
  compile_args: test_arguments,
  include_directories: include_directories('.'),
  dependencies: [core_dependency, dependency('cmocka')],
)

support_sources = []
subdir('support')
test_dependency = declare_dependency(
  link_with: static_library('support', support_sources, dependencies: test_base),
  dependencies: test_base,
)

# cmocka programs. Those in the second list run under ThreadSanitizer as well.
test_programs = []
threaded_test_programs = []
# Programs that the interop scripts call.
interop_programs = []

subdir('adapters')
subdir('verbs')
subdir('memory')
subdir('unit')
subdir('sim')
subdir('interop')
subdir('fuzz')

alias_target('interop-programs', core_library, programs, interop_programs)

# tests/run reads its work from this file.
listing = []
foreach program : test_programs + threaded_test_programs
  listing += ['asan', program.full_path()]
endforeach
foreach program : threaded_test_programs
  listing += ['tsan', program.full_path()]
endforeach
configure_file(output: 'programs.txt', command: ['printf', '%s %s\n', listing], capture: true)
