launcher_sources += files(
  'actions.c',
  'event.c',
  'job.c',
  'job_attempt.c',
  'job_cause.c',
  'job_clock.c',
  'job_nodes.c',
  'job_stop.c',
  'rank_results.c',
  'restart.c',
  'roster.c',
  'signal_sorter.c',
)
