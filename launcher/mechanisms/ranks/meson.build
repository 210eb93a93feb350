launcher_sources += files(
  'crew.c',
  'gauge.c',
  'job_socket.c',
  'listener.c',
  'memory_watch.c',
  'processes.c',
  'signal_desk.c',
  'spawn.c',
  'stack_dumper.c',
  'sweep.c',
)
