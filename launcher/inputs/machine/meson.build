launcher_sources += files(
  'gpu_health.c',
  'gpu_probe.c',
  'gpus.c',
  'host_facts.c',
  'isolation.c',
  'nccl_search.c',
  'numa.c',
  'python_probe.c',
  'survey.c',
  'trial_job.c',
)
