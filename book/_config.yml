title: Heatmaps on Trial
author: the Heatmaps on Trial contributors
copyright: "2026"
only_build_toc_files: true
bibtex_bibfiles: [references.bib]

# Where the book is published, as https://github.com/OWNER/NAME. Left empty, it is taken from GitHub Actions or
# from the git remote. With no address there are no Colab links.
repository:
  url: ""
  branch: main

execute:
  execute_notebooks: "off" # papermill has run them
  stderr_output: remove # progress bars

sphinx:
  config:
    # Listed in full to leave out sphinx_thebe, whose script throws an error on every page.
    extensions:
      - sphinx_togglebutton
      - sphinx_copybutton
      - myst_nb
      - jupyter_book
      - sphinx_comments
      - sphinx_external_toc
      - sphinx_design
      - sphinx_book_theme
      - sphinxcontrib.bibtex
      - sphinx.ext.autodoc
      - sphinx.ext.napoleon
      - sphinx_exercise
      - sphinx-mathjax-offline
      - xaibook.publish.terms
    exercise_style: solution_follow_exercise # a link in a solution's bar would break its toggle
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
    default_role: literal
    autodoc_typehints: none
    autodoc_member_order: bysource
    add_module_names: false
    napoleon_use_ivar: true
    bibtex_reference_style: author_year
    bibtex_default_style: plain
    myst_heading_anchors: 3
    html_copy_source: false # a page links to its clean notebook instead
    html_theme_options:
      navbar_persistent: [] # or there are two search boxes
      use_download_button: false
      use_fullscreen_button: false
      home_page_in_toc: true
      launch_buttons: {}
