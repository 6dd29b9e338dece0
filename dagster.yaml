# For `dagster dev` in the checkout, whose history lasts until it exits.
# `pointworld-assets ui` writes its own from the settings, and keeps the history in the home folder.
telemetry:
  enabled: false
nux:
  enabled: false
concurrency:
  runs:
    max_concurrent_runs: 6
  pools:
    granularity: run
    default_limit: 4
