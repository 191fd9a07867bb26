foreach name : ['budget', 'sessions']
  test_programs += executable(name + '_test', name + '_test.c', dependencies: test_dependency)
endforeach
threaded_test_programs += executable('on_adapters_test', 'on_adapters_test.c',
  dependencies: adapters_dependency)
test_programs += executable('controllers_test', 'controllers_test.c', dependencies: test_dependency,
  link_args: '-Wl,--wrap=mmap64,--wrap=munmap')
