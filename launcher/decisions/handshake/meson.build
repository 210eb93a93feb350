launcher_sources += files(
  'handshake.c',
  'handshake_notices.c',
  'handshake_trouble.c',
)
