# The development environment. `./dev` creates it, and creates it again when this file changes.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu*
  - numpy=2.5.4
  # Libraries. LibTorch fixes the version of Protobuf.
  - libprotobuf=7.35.1
  - xxhash=0.8.3
  - nlohmann_json=3.12.0
  - cli11=2.7.2
  - libcrc32c=1.1.2
  - snappy=1.2.2
  - zlib=1.3.2
  - fmt=12.1.0
  - libarrow=25.0.0
  # Building
  - gxx=15.3
  - cmake=4.4.4
  - ninja=1.13.2
  - ccache=4.14
  - scikit-build-core=1.1.1
  - patchelf=0.19.2
  # Testing
  - gtest=1.17.0
  - gmock=1.17.0
  - pytest=9.1.1
  - pytest-xdist=3.8.0
  - hypothesis=6.170.1
  - minio-server=2025.01.20.14.49.07
  # Linting
  - clang-tools=22.1.0
  - clang-22=22.1.0 # For the headers that clang-tidy needs.
  - ruff=0.16.9
  - mypy=1.20.0
  - types-pyyaml=6.0.12.20260815
  - py-rattler=0.26.0 # For its types.
  - actionlint=1.7.12
  - shellcheck=0.11.0
  - pip=26.2.1
  - pip:
      # conda-forge has no build of these versions that installs beside this PyTorch.
      - safetensors==0.8.0
      - torchdata==0.11.0
