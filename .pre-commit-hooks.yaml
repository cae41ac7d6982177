# It reads the whole repository, since a changed topology makes claims stale in unchanged files.
- id: multikv-claims
  name: multikv claims
  description: Check the numbers that comments and docs claim about KV caches.
  entry: multikv claims
  args: ["."]
  language: python
  additional_dependencies: ["--config-settings=install=light"]
  pass_filenames: false
  always_run: true
