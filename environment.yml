# conda env create -f environment.yml && conda activate hcnb && make test BIN=
name: hcnb
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - dask-core>=2025.1
  - distributed>=2025.1
  - filelock>=3.20.4
  - jupyter>=1.0
  - jupyter_client>=8.0
  - matplotlib-base>=3.8
  - mlxtend>=0.23
  - nbclient>=0.8
  - nbformat>=5.9
  - nbval>=0.11
  - numba>=0.60
  - numpy>=2.0
  - openpyxl>=3.1
  - pandas>=2.2
  - papermill>=2.6
  - pillow>=10.0
  - pytest>=8.0
  - pytorch-cpu>=2.9
  - pyyaml>=6.0
  - scipy>=1.13
  - torchvision>=0.24
  - tqdm>=4.66
  - traitlets>=5.9
  - hypothesis>=6.100
  - mypy>=1.11
  - psutil>=5.9
  - pytest-xdist>=3.6
  - ruff>=0.6
  - scikit-learn>=1.4
  - make
  - pip
  - pip:
      - --editable .
