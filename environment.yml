# conda env create --file environment.yml, in the checkout. conda-forge lacks grad-cam and Quantus, so pip installs the rest.
# On a Mac, the pins need Apple silicon and macOS 15.
name: xaibook
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11.5,<3.12
  - pip
  # It satisfies both grad-cam and Quantus, whose own choice of OpenCV needs libGL, which servers lack.
  - py-opencv=4.13.*=headless*
  - numpy=2.3.5
  - pip:
      - --constraint constraints.txt
      - --editable .[clip,lab]
      - quantus
