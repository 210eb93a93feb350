# Stand-ins for the CUDA driver, NCCL and NVML, under their real names. See README.md.
libm = cc.find_library('m', required: false)
standin_base = static_library('standin_base', 'faults.c', 'machine.c', '../../common/memory.c',
  include_directories: root_include, gnu_symbol_visibility: 'hidden')

standins = []
foreach name, library : {
  'cuda': ['1', files('driver_devices.c', 'driver_for_torch.c', 'driver_kernel.c',
    'driver_memory.c', 'driver_streams.c')],
  'nccl': ['2', files('nccl_collectives.c', 'nccl_communicators.c', 'nccl_for_torch.c', 'nccl_reduce.c',
    'nccl_transfers.c')],
  'nvidia-ml': ['1', files('nvml.c', 'nvml_health.c', 'nvml_script.c', 'torch_nvml.c')],
}
  standins += shared_library(name, library[1], soversion: library[0], include_directories: root_include,
    link_with: standin_base, dependencies: [libdl, libm, dependency('threads')], gnu_symbol_visibility: 'hidden')
endforeach

if get_option('simulated-torch').length() > 0
  subdir('torch')
endif

foreach name, sources : {
  'driver': files('test_driver.c', 'trial.c'),
  'nccl': files('test_nccl.c', 'trial.c'),
  'probe': files('test_probe.c'),
}
  test(name, executable('test_' + name, sources, dependencies: [launcher, worker, cmocka]), suite: 'standins',
    env: {'LD_LIBRARY_PATH': meson.current_build_dir()}, depends: standins, timeout: 180)
endforeach
