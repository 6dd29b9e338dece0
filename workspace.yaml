load_from:
  - python_module: pointworld_assets.definitions
