# The manual as a site. Install its tools with `pip install ".[docs]"`, and read it with `mkdocs serve`.
site_name: moe_parallel
site_description: Fine-tune Hugging Face mixture-of-experts models with expert parallelism and FSDP2.
use_directory_urls: false  # so that the links also work when the site is opened from disk

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - One GPU: one-gpu.md
      - One node: one-node.md
      - Many nodes: many-nodes.md
      - Agent data: agent-data.md
      - Long context: long-context.md
      - Preferences and RL: preferences-and-rl.md
      - Evaluation: evaluation.md
      - Serving: serving.md
  - Troubleshooting: troubleshooting.md
  - Reference:
      - Flags: flags.md
      - Data: data.md
      - Models: models.md
      - LoRA: lora.md
      - Layouts: layouts.md
      - Memory: memory.md
      - Attention: attention.md
      - Prefix trees: prefix-trees.md
      - Checkpoints: checkpoints.md
      - Quantized exports: quantized-exports.md
      - Plan, verify and report: tools.md
      - Configs of other tools: other-tools.md
      - DPO, KTO, GRPO and distillation: post-training.md
      - Trainer, TRL and accelerate: integrations.md
      - Python API: api.md
      - API reference: api-reference.md
      - Kernels: kernels.md
  - About:
      - Hardware: hardware.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Contributing: contributing.md

theme:
  name: material
  font: false  # the theme would load its fonts from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the same anchors as on GitHub

hooks:
  - scripts/site_hook.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the source, and never import it or torch
            docstring_options:
              warn_missing_types: false
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
