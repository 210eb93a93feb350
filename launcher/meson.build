launcher_sources = files(
  'guardian.c',
  'guardian_report.c',
  'supervisor.c',
  'supervisor_actions.c',
  'supervisor_signals.c',
)

subdir('commands')
subdir('consumers')
subdir('decisions/blame')
subdir('decisions/devices')
subdir('decisions/doctor')
subdir('decisions/handshake')
subdir('decisions/http')
subdir('decisions/job')
subdir('decisions/layouts')
subdir('decisions/nodes')
subdir('decisions/output')
subdir('decisions/plan')
subdir('decisions/progress')
subdir('inputs')
subdir('inputs/machine')
subdir('inputs/options')
subdir('inputs/scheduler')
subdir('mechanisms')
subdir('mechanisms/companions')
subdir('mechanisms/network')
subdir('mechanisms/nodes')
subdir('mechanisms/output')
subdir('mechanisms/ranks')

launcher_needs = [common, inih, libsodium, libsystemd, threads]
launcher = declare_dependency(
  link_with: static_library('launcher', launcher_sources, dependencies: launcher_needs),
  dependencies: launcher_needs,
)
