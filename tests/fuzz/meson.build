nfs_step_sources = files('nfs/attributes.c', 'nfs/locks.c', 'nfs/peer.c')
fuzz_sources = nfs_step_sources + files(
  'commands.c', 'conversation.c', 'fuzzer.c', 'harness.c', 'nfs/callouts.c', 'nfs/calls.c',
  'nvme_commands.c', 'text.c',
)
fuzz_wrappers = []
foreach function : [
  'bind', 'job_submit', 'pool_take', 'recvmsg', 'sendmsg', 'socket', 'socket_addresses',
  'socket_connect', 'socket_connect_privileged',
]
  fuzz_wrappers += '-Wl,--wrap=' + function
endforeach

interop_programs += executable('replay', fuzz_sources, 'replay.c',
  link_args: fuzz_wrappers, dependencies: test_dependency)
if meson.get_compiler('c').get_id() == 'clang'
  executable('fuzzer', fuzz_sources,
    link_args: fuzz_wrappers + ['-fsanitize=fuzzer'], dependencies: test_dependency)
endif

test_programs += executable('silence_test', 'silence_test.c', 'harness.c',
  link_args: fuzz_wrappers, dependencies: test_base)

allocation_wrappers = []
foreach function : ['aligned_alloc', 'calloc', 'malloc', 'mmap64', 'realloc', 'reallocarray', 'strdup']
  allocation_wrappers += '-Wl,--wrap=' + function
endforeach
test_programs += executable('no_memory_test', 'no_memory_test.c', 'harness.c', nfs_step_sources,
  link_args: fuzz_wrappers + allocation_wrappers, dependencies: test_base)
