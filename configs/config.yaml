# The order of composition: later entries win, and key=value arguments come last.
# No default is written here. Each is stated once, in swiftrl/config/, and listed in docs/settings.md.
defaults:
  - _self_
  - model: null
  - data: null
  - launch: null
  - recipe: null
