site_name: histodg
site_dir: dist/site
theme:
  name: readthedocs
  highlightjs: false  # which would be loaded from another site
hooks: [docs/mkdocs_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - tutorial.md
  - Guides:
      - guides/auto.md
      - guides/patches.md
      - guides/annotated-slides.md
      - guides/slide-labels.md
      - guides/cohorts.md
      - guides/paper.md
      - guides/encoders.md
      - guides/sweeps.md
      - guides/reports.md
      - guides/sharing.md
      - guides/upgrading.md
      - guides/models.md
      - guides/new-hospital.md
      - guides/python.md
      - guides/plugins.md
  - Explanations:
      - explanations/protocol.md
      - explanations/statistics.md
      - explanations/architecture.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/methods.md
      - reference/api.md
      - reference/formats.md
  - limits.md
  - figures.md
  - credits.md
  - CHANGELOG.md
  - CONTRIBUTING.md
