# Each name is a file test_NAME.c.
unit_tests = [
  'activity',
  'checkup',
  'common',
  'companion',
  'config',
  'console',
  'deadlocks',
  'device_check',
  'devices',
  'fold',
  'handshake',
  'hostlist',
  'job',
  'kernel',
  'large_job',
  'layout_compare',
  'layout_read',
  'link',
  'live_layout',
  'meeting',
  'needles',
  'nodes',
  'numa',
  'options',
  'outbox',
  'peers',
  'progress',
  'python_frame',
  'rendezvous',
  'scheduler',
  'signal_sorter',
  'webhook_text',
]

foreach name : unit_tests
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: [launcher, worker, cmocka]))
endforeach
