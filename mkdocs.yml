site_name: gradsync
site_description: JAX-style gradients for PyTorch, synced with one flat all-reduce and no hooks
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - index.md
  - Guide:
      - from-ddp.md
      - integrations.md
      - losses.md
      - batches.md
      - modules.md
      - state.md
      - derivatives.md
      - precision.md
      - optimizers.md
      - rules.md
      - recipes.md
      - notebooks.md
  - Running:
      - launching.md
      - saving.md
      - sharding.md
      - compile.md
      - performance.md
      - troubleshooting.md
  - Reference:
      - api.md
      - examples.md
      - reproductions.md
      - internals.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
