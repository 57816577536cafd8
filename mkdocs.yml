site_name: Voxelith
site_description: Convolutional networks on volumes, on generated CPU and GPU kernels
site_dir: build/manual
use_directory_urls: false  # So the pages open from a folder, with no server.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Install: index.md
  - Recipes:
      - nnU-Net: nnunet.md
      - From DICOM: from-dicom.md
      - Skull-strip and parcellate: brain.md
      - Filter a stack: filtering.md
      - Speed up PyTorch: pytorch.md
      - Train: training.md
  - Reference:
      - Command line: command-line.md
      - Volumes: volumes.md
      - Any network: networks.md
      - Batches and reports: batches.md
      - Large volumes: large-volumes.md
      - Models: models.md
      - Python: python.md
      - Operators: operators.md
      - GPU: gpu.md
      - Performance: performance.md
      - API: api.md
  - Development:
      - Architecture: architecture.md
      - Adding an op: adding-an-op.md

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
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "^__(init|call)__$", "!^operator$"]
            inherited_members: [lr, state, step]  # of the optimisers
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 100
