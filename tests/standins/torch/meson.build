# What lets torch's CUDA wheels run on the stand-ins: a CUDA runtime and kernels, built once for each torch.
add_languages('cpp', native: false)
fs = import('fs')

foreach packages : get_option('simulated-torch')
  # "__version__ = '2.11.0+cu130'" gives 2.11.
  parts = fs.read(packages / 'torch/version.py').split('__version__ = \'')[1].split('.')
  release = parts[0] + '.' + parts[1]
  headers = []
  # CUDA 13's wheels share one folder, and CUDA 12's have one each.
  foreach folder : ['torch', 'nvidia/cu13', 'nvidia/cuda_runtime', 'nvidia/cuda_nvcc']
    headers += ['-isystem', packages / folder / 'include']
  endforeach

  shared_module('kernels-' + release, 'kernels.cpp', include_directories: root_include,
    cpp_args: headers, override_options: ['cpp_std=c++20', 'debug=false', 'optimization=0'],
    link_args: ['-L' + packages / 'torch/lib', '-ltorch_cpu', '-lc10_cuda', '-lc10'])
  shared_library('runtime-' + release,
    'runtime_devices.c', 'runtime_launches.c', 'runtime_memory.c', 'runtime_streams.c',
    c_args: headers + ['-DKERNELS_LIBRARY="libkernels-@0@.so"'.format(release)], build_rpath: '$ORIGIN',
    include_directories: root_include, link_with: standin_base, dependencies: [libdl, threads],
    gnu_symbol_visibility: 'hidden')
endforeach
