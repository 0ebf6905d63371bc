site_name: nemo-distloss
docs_dir: build/manual # `make docs` copies the pages there, with the files that they link to
site_dir: build/site
use_directory_urls: false
strict: true
theme: readthedocs

nav:
  - README.md
  - docs/tutorial.md
  - Library:
      - docs/planning.md
      - docs/choosing.md
      - docs/losses.md
      - docs/post-training.md
      - docs/pretrained.md
      - docs/other-trainers.md
      - docs/stacks.md
      - docs/ops.md
      - docs/moe.md
      - docs/scaling.md
      - docs/gpu.md
      - docs/migrating.md
  - Recipes:
      - docs/recipes.md
      - docs/runs.md
      - docs/fine-tuning.md
      - docs/data.md
      - docs/chat.md
  - Reference:
      - docs/api.md
      - docs/config.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            members_order: source
            merge_init_into_class: true
            docstring_options:
              warnings: false # a docstring leaves out the arguments that need no words
