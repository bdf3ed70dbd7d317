# What builds the wheels. `./dev wheel` creates it, and creates it again when this file changes.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  # From GCC 13 on, <iostream> needs a symbol that the runtime of manylinux_2_28 cannot be given.
  - gxx=12.4
  - sysroot_linux-64=2.28
  - sysroot_linux-aarch64=2.28
  - cmake=4.4.4
  - ninja=1.13.2
  - ccache=4.14
  - pip=26.2.1
  - pip:
      - auditwheel==6.8.2
      - build==1.6.1
      - patchelf==0.19.3.0
      - py-rattler==0.30.0
      - pyarrow==27.0.0 # The Arrow inside torchcairn-remote.
      - scikit-build-core==1.2.1
