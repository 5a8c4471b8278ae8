# conda env create --file environment.yml, in the checkout. conda-forge lacks grad-cam, so pip installs the rest.
name: xaibook
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .
