launcher_sources += files(
  'outbox.c',
  'url.c',
)
