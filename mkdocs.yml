site_name: Fuseline
strict: true
# So that the site also opens from the disk, with no server.
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/
not_in_nav: /src/

theme:
  name: readthedocs
  # It would be fetched from another site.
  highlightjs: false
extra_css: [site.css]

nav:
  - Fuseline: index.md
  - Segment scans and run trained models:
      - Whole scans: scans.md
      - Model files: model-files.md
  - Speed up a PyTorch model:
      - Compiling a model: usage.md
      - Running a program unchanged: run.md
      - Recipes: recipes.md
      - GPUs: gpu.md
  - Spread out and save:
      - Global tensors: distributed.md
      - Records: records.md
  - Predict through concepts:
      - Concepts: concepts.md
      - From tables: concept-tables.md
      - Training: concept-training.md
      - Generation: concept-generation.md
  - When it is wrong or slow:
      - Troubleshooting: troubleshooting.md
      - The performance model: performance-model.md
  - Look something up:
      - Commands and their JSON: commands.md
      - Python API: api.md
      - Operators: operators.md
      - Performance: performance.md
      - Platforms: platforms.md
      - Glossary: glossary.md
  - Change Fuseline:
      - Architecture: architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
