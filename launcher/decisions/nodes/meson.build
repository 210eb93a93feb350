launcher_sources += files(
  'applicant.c',
  'meeting.c',
  'membership.c',
  'node_codec.c',
  'nodes.c',
  'rendezvous.c',
  'rendezvous_text.c',
  'search_text.c',
)
