core_sources += files(
  'dhchap.c',
  'dhchap_host.c',
  'dhchap_secret.c',
  'pdu_stream.c',
)
