launcher_sources += files(
  'address.c',
  'dial.c',
  'door.c',
  'link.c',
  'lookup.c',
  'port.c',
  'route.c',
  'seal.c',
  'socket_owner.c',
)
