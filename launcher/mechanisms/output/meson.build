launcher_sources += files(
  'log_file.c',
  'log_tree.c',
  'outlet.c',
  'rank_output.c',
  'relay.c',
  'stream_pipe.c',
  'writer.c',
)
