"""A plug-in's version follows all the code that it runs, and nothing else."""

import importlib
import os
import subprocess
import sys

import pytest
from helpers import samples, small_cnn

import xaibook as xb
from xaibook.hashing import source_version

PRELUDE = """
import abc, dataclasses, enum, functools, logging, pathlib, re, threading, typing
import numpy as np, torch
def hole(value):
    array = np.ones((64, 64)); array[30, 30] = value
    return array
"""
# Each defines f, whose result depends on the number in place of VALUE. helper.py has g(), which returns it.
FORMS = {
    "body": "def f(x): return x ** VALUE",
    "lambda": "f = lambda x: [y + VALUE for y in x if y in {'a', 'b', 'c'}]",
    "helper": "def g(): return VALUE\ndef f(x): return g() + f(x)",
    "global": "K = {'a': {VALUE, 'b', 'c'}}\ndef f(x): return [K for _ in x]",
    "array": "K = hole(VALUE)\ndef f(x): return K",
    "closure": "def make(k): return lambda x: k\nf = make(VALUE)",
    "default": "def f(x, k=VALUE): return k",
    "keyword default": "def f(x, *, k=torch.tensor(hole(VALUE))): return k",
    "partial": "f = functools.partial(torch.add, other=torch.tensor(hole(VALUE)))",
    "decorated": "def timed(g): return lambda *a: g(*a)\n@timed\ndef f(x): return VALUE",
    "decorated by a library": "@torch.no_grad()\ndef f(x): return VALUE",
    "memoised helper": "@functools.cache\ndef g(): return VALUE\ndef f(x): return g()",
    "object's code": "class M:\n def __call__(self, x): return VALUE\nf = M()",
    "object's state": "class M:\n def __call__(self, x): return self.k\nf = M(); f.k = VALUE; f.me = f",
    "slots": "class M:\n __slots__ = ['k']\n def __call__(self, x): return self.k\nf = M(); f.k = VALUE",
    "base class": "class A(abc.ABC):\n @property\n def k(self): return VALUE\nclass f(A): pass",
    "bound method": "@dataclasses.dataclass\nclass M:\n k: int\n def g(self): return self.k\nf = M(VALUE).g",
    "named tuple": "class K(typing.NamedTuple):\n k: int\nk = K(VALUE)\ndef f(x): return k",
    "enum": "class K(enum.Enum):\n A = VALUE\ndef f(x): return K.A",
    "network": "net = torch.nn.Linear(1, 1, False); net.weight.data.fill_(VALUE)\ndef f(x): return net(x)",
    "module": "import helper\ndef f(x): return helper.g()",
    "import inside": "def f(x):\n from helper import g\n return g()",
    "furniture": "K = threading.Lock(), logging.getLogger('a'), re.compile('VALUE'), pathlib.Path('a'), "
    "np.random.default_rng(0), torch.device('cpu'), torch.float32, np.abs, print\ndef f(x): return K",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # two versions may have one size and time

    def forget():
        for name in ("mine", "helper"):
            sys.modules.pop(name, None)

    def load(source, value):
        (tmp_path / "mine.py").write_text(PRELUDE + source.replace("VALUE", str(value)))
        (tmp_path / "helper.py").write_text(f"def g(): return {value}")
        importlib.invalidate_caches()
        forget()
        return importlib.import_module("mine").f

    yield load
    forget()


@pytest.mark.parametrize("form", FORMS)
def test_an_edit_changes_the_version_and_a_reload_does_not(load, form):
    first, edited, again = (source_version(load(FORMS[form], value)) for value in (2, 3, 2))
    assert None is not edited != first == again


def test_comments_and_unused_names_change_nothing(load):
    plain = source_version(load(FORMS["helper"], 2))
    assert source_version(load(f"# a note\nunused = 1\n\n{FORMS['helper']}  # another", 2)) == plain


def test_the_version_is_of_the_code_that_was_imported(load, tmp_path):
    before = source_version(function := load(FORMS["body"], 2))
    (tmp_path / "mine.py").write_text(PRELUDE + FORMS["body"].replace("VALUE", "3"))
    assert source_version(function) == before


@pytest.mark.slow
def test_every_process_gives_the_same_version(tmp_path):
    (tmp_path / "helper.py").write_text("def g(): return 2")
    for number, source in enumerate(FORMS.values()):
        (tmp_path / f"form{number}.py").write_text(PRELUDE + source.replace("VALUE", "2"))
    program = (
        "import captum.attr, quantus; from xaibook.hashing import source_version\n"
        f"own = [__import__(f'form{{number}}').f for number in range({len(FORMS)})]\n"
        "print(*map(source_version, [*own, captum.attr.Saliency, quantus.Sparseness(disable_warnings=True)]))"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": seed},
            text=True,
        ).split()
        for seed in "12"
    )
    assert first == second
    assert len(set(first) - {"None"}) == len(FORMS) + 2


@pytest.mark.slow
def test_a_quantus_metrics_version_follows_its_settings_and_not_its_use():
    import quantus

    metric, other = (quantus.Sparseness(disable_warnings=True, normalise=each) for each in (True, False))
    before = source_version(metric)
    assert xb.score(metric, samples(1)[0].image).isfinite().all()
    assert source_version(metric) == before != source_version(other)


def test_what_cannot_be_hashed_is_scored_but_not_cached(tmp_path):
    powers = (each for each in range(1, 9))

    def drawn(model, images, targets):
        return images ** next(powers)

    with pytest.warns(UserWarning, match="rows of drawn are not cached"):
        table = xb.audit({"net": small_cnn()}, {"mine": drawn}, "ebpg", samples(1), progress=False)
    assert table["status"].item() == "ok"
    assert not (tmp_path / "cache").exists()
