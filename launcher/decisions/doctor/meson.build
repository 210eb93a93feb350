launcher_sources += files(
  'checkup.c',
  'checkup_devices.c',
  'checkup_host.c',
  'checkup_software.c',
)
