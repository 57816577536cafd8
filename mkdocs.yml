site_name: Voxelith
site_description: Convolutional networks on volumes, on generated CPU and GPU kernels
site_dir: build/manual
use_directory_urls: false  # So the pages open from a folder, with no server.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Getting started:
      - Install: index.md
      - Run an nnU-Net folder: nnunet.md
      - Speed up a PyTorch model: pytorch.md
      - Run an ONNX file: onnx.md
  - How-to:
      - Segment DICOM scans: from-dicom.md
      - Skull-strip and parcellate: brain.md
      - Run a folder of scans: batches.md
      - Run large volumes: large-volumes.md
      - Run other kinds of network: networks.md
      - Run on a GPU: gpu.md
      - Filter a stack: filtering.md
      - Train without PyTorch: training.md
  - Reference:
      - Command line: command-line.md
      - Volumes: volumes.md
      - DICOM: dicom.md
      - Reports: reports.md
      - Models: models.md
      - nnU-Net support: nnunet-support.md
      - Python: python.md
      - Operators: operators.md
      - Performance: performance.md
      - API: api.md
  - Internals:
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
