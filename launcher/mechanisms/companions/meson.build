launcher_sources += files(
  'companion.c',
  'courier.c',
  'device_watch.c',
  'preloader.c',
  'store_keeper.c',
)
