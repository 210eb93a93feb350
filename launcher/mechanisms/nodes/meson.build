launcher_sources += files(
  'cluster.c',
  'election.c',
  'forming.c',
  'guest.c',
  'head.c',
  'head_visitors.c',
  'party.c',
  'peers.c',
  'search.c',
)
