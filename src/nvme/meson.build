core_sources += files(
  'pdu_stream.c',
)
