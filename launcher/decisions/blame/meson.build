launcher_sources += files(
  'blame.c',
  'cause.c',
  'evidence.c',
  'explain.c',
  'fragments.c',
  'python_frame.c',
  'suspect.c',
  'traceback_text.c',
)
