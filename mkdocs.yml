site_name: exportkit
site_description: A public, stable toolkit around torch.export

nav:
  - Home: index.md
  - Guides:
      - guides/check-calls.md
      - guides/deploy.md
      - guides/gate-a-rollout.md
      - guides/export-a-model.md
      - guides/register-a-class.md
      - guides/write-a-back-end.md
      - guides/debug.md
  - Reference:
      - Checking calls:
          - validation.md
          - indices.md
          - contract-files.md
          - command.md
      - Deploying:
          - deploying.md
          - requests.md
          - rollout.md
          - passes.md
          - pipelines.md
      - Exporting:
          - export.md
          - language-models.md
          - draft-export.md
          - patching.md
          - classes.md
      - Back ends:
          - backends.md
          - exporters.md
          - graphs.md
          - deduplication.md
          - migration.md
      - Debugging:
          - verify.md
          - compare.md
          - minify.md
      - API:
          - exportkit: api.md
          - exportkit.compat: api-compat.md
  - The project:
      - benchmarks.md
      - compatibility.md
      - architecture.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [site.css]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      # Split at punctuation too, so that "embed" finds `contract.embed(path)`.
      separator: '[\s\-.,:;=()\[\]{}"`/]+'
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
