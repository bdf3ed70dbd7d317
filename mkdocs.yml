# The manual as a site. `./dev docs` builds it, and fails on a broken link or a page that nav lacks.
site_name: torchcairn
site_dir: build/site
strict: true
use_directory_urls: false # So that it can be read from the disk, without a server.
hooks: [tools/site/hooks.py]
watch: [README.md, CONTRIBUTING.md, plugin/include, python_shim]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python_shim]
          options:
            allow_inspection: false
            preload_modules: [_torchcairn_vllm]
            extensions: [unpack_typeddict]
            filters: ["!^_", "^__(init|call|getitem)__$"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_docstring_parameters: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Overview: index.md
  - Getting started:
      - guides/install.md
      - guides/tutorial.md
      - guides/troubleshooting.md
  - Moving from:
      - torch.save: guides/from-torch-save.md
      - safetensors: guides/from-safetensors.md
      - DCP: guides/from-dcp.md
      - tf.train.Checkpoint: guides/from-tensorflow.md
  - Guides:
      - guides/saving.md
      - guides/state.md
      - guides/objects.md
      - guides/manager.md
      - guides/changes.md
      - guides/trainers.md
      - guides/deepspeed.md
      - guides/distributed.md
      - guides/nodes.md
      - guides/accelerators.md
      - guides/storage.md
      - guides/formats.md
      - guides/tools.md
      - guides/serving.md
      - guides/vllm.md
      - guides/cpp.md
  - Reference:
      - reference/python.md
      - reference/cpp.md
      - reference/ops.md
      - reference/command.md
      - reference/reliability.md
      - reference/performance.md
      - changelog.md
      - reference/glossary.md
  - Internals:
      - contributing.md
      - internals/architecture.md
      - internals/format.md
      - internals/kinds.md
      - internals/testing.md
      - internals/releasing.md
