site_name: exportkit
site_description: A public, stable toolkit around torch.export

nav:
  - Home: index.md
  - Running programs:
      - validation.md
      - indices.md
      - deploying.md
      - requests.md
      - verify.md
      - contract-files.md
      - rollout.md
      - command.md
  - Exporting:
      - export.md
      - language-models.md
      - classes.md
      - draft-export.md
      - patching.md
  - Writing exporters:
      - exporters.md
      - graphs.md
      - pipelines.md
      - passes.md
      - deduplication.md
      - backends.md
      - minify.md
      - compare.md
      - migration.md
  - Reference:
      - api.md
      - benchmarks.md
      - compatibility.md
      - architecture.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            members_order: source
            filters: ["!^_"]
