launcher_sources += files(
  'briefing.c',
  'fingerprint.c',
  'own_identity.c',
  'program.c',
  'report_target.c',
  'token.c',
)
