launcher_sources += files(
  'doctor.c',
  'job_query.c',
  'layout.c',
  'layout_diff.c',
  'print.c',
  'report.c',
  'run.c',
  'stacks.c',
  'status.c',
)
