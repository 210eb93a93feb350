launcher_sources += files(
  'cpu_binding.c',
  'device_list.c',
  'device_mask.c',
  'hostlist.c',
  'placement.c',
  'plan.c',
  'rank_setup.c',
)
