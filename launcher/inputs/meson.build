launcher_sources += files(
  'briefing.c',
  'fingerprint.c',
  'program.c',
  'report_target.c',
  'token.c',
)
