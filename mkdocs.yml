site_name: egocache
site_description: Run frozen backbones over first-person video once; train Talking-to-Me heads from the cache.

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site

hooks:
  - scripts/site_examples.py

nav:
  - Overview: index.md
  - Your first hour: first-hour.md
  - Bring your data:
      - Ego4D: ego4d.md
      - Tables: datasets.md
      - Annotation files: annotation-files.md
      - Labelling: labelling.md
      - Plain videos: videos.md
      - Recordings: recordings.md
  - Extract features:
      - Extraction: extraction.md
      - Weights: weights.md
      - GPUs and clusters: clusters.md
      - The cache: cache.md
  - Train and score:
      - Training: training.md
      - Fine-tuning: finetuning.md
      - Scoring: scoring.md
      - Comparing models: comparing.md
      - Reports: report.md
      - Predicting on a video: predict.md
      - Reproducing the papers: reproduce.md
  - Extend and share:
      - Your own head: own-head.md
      - Your own stage: own-stage.md
      - Exchanging features: exchange.md
      - Sharing caches and runs: sharing.md
  - Reference:
      - Architecture: architecture.md
      - Commands: commands.md
      - Python API: api.md
      - All stages: stages.md
      - egoadapt: egoadapt.md
      - sicnet: sicnet.md
      - social: social.md
      - Baselines: baselines.md
      - Cache format: format.md
      - Performance: performance.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            members_order: source
            docstring_options: {warn_missing_types: false}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
