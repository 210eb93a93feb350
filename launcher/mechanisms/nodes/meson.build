launcher_sources += files(
  'cluster.c',
  'election.c',
  'forming.c',
  'guest.c',
  'head.c',
  'head_file.c',
  'head_visitors.c',
  'party.c',
  'peers.c',
  'search.c',
)
