launcher_sources += files(
  'console.c',
  'fold.c',
  'needles.c',
)
