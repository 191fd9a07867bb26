core_sources += files(
  'catalog.c',
)
