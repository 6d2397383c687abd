site_name: replaytool
strict: true
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/
theme:
  name: readthedocs
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Getting started: [installing.md, tutorial.md, glossary.md]
  - How-to:
      - files.md
      - recipes.md
      - robots.md
      - training.md
      - mixing.md
      - buffer.md
      - recording.md
      - curating.md
      - editing.md
      - minerl.md
      - remote.md
      - cluster.md
  - Reference:
      - commands.md
      - api.md
      - sources.md
      - codecs.md
      - messages.md
      - guarantees.md
      - systems.md
      - format.md
      - CHANGELOG.md
  - Contributing: [CONTRIBUTING.md, code.md, extending.md, benchmarks.md]
