launcher_sources += files(
  'channel.c',
  'loop.c',
  'systemd_link.c',
)
