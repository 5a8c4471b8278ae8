# conda env create --file environment.yml, in the checkout. conda-forge lacks grad-cam, so pip installs the rest.
# On a Mac, the pins need Apple silicon and macOS 15.
name: xaibook
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11.5,<3.12
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .
