launcher_sources += files(
  'command_table.c',
  'config.c',
  'config_files.c',
  'config_text.c',
  'option_help.c',
  'option_table.c',
  'option_values.c',
  'options.c',
  'secrets.c',
  'token_rules.c',
)
