# The manual as a site. `./dev docs` builds it, and fails on a broken link or a page that nav lacks.
site_name: torchcairn
site_dir: build/site
strict: true
use_directory_urls: false # So that it can be read from the disk, without a server.
hooks: [tools/site/hooks.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, plugin/include, python_shim, tools/site]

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

nav:
  - Overview: index.md
  - Getting started:
      - guides/install.md
      - guides/tutorial.md
      - guides/moving.md
      - guides/troubleshooting.md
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
      - reference/integrations.md
      - reference/building.md
      - reference/reliability.md
      - reference/limits.md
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
