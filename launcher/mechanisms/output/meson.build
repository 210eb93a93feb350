launcher_sources += files(
  'file_queue.c',
  'held_copy.c',
  'log_file.c',
  'log_tree.c',
  'outlet.c',
  'pacing.c',
  'rank_output.c',
  'relay.c',
  'stream_pipe.c',
  'writer.c',
)
