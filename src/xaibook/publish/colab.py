"""The copies of the notebooks that readers download or open in Colab, which install the package there."""

from typing import Any

from nbformat.v4 import new_code_cell

BRANCH = "colab"  # where the Pages workflow puts them: Colab opens notebooks only from GitHub
_INSTALL = """\
# In Colab, install the book's package. Anywhere else this does nothing.
import subprocess
import sys
from importlib.util import find_spec

if "google.colab" in sys.modules and not find_spec("xaibook"):
    source = {source!r}
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", source], check=True)"""


def self_installing(notebook: Any, repository: dict[str, str]) -> Any:
    source = f"git+{repository['url'].rstrip('/')}@{repository['branch']}"
    notebook.cells.insert(1, new_code_cell(_INSTALL.format(source=source), id="install"))
    return notebook


def colab_address(name: str, repository: dict[str, str]) -> str:
    project = repository["url"].removeprefix("https://github.com/").rstrip("/")
    return f"https://colab.research.google.com/github/{project}/blob/{BRANCH}/{name}.ipynb"
