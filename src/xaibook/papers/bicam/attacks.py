"""The attacks that both BiCAM chapters read, which are too slow to run twice."""

from itertools import product
from typing import TYPE_CHECKING

import pandas as pd

from xaibook.experiments.studies import Outcome
from xaibook.papers.bicam.held_out import HeldOutAudit

if TYPE_CHECKING:
    from xaibook.publish.chapter import Chapter

ATTACKS = {"pgd": "PGD", "mi_fgsm": "MI-FGSM", "cw": "C&W"}
_READS = ("pnr", "original_pnr", "confidence", "fooled", "size")


def attacked(chapter: "Chapter", heads: Outcome) -> dict[str, pd.DataFrame]:
    """Attack the photos that `heads` get right, and return for each attack the rows of `under_attack`.

    The rows hold every reading of BiCAM's map: of the clean photo, of the attacked one, and of the attack
    scrambled into noise. C&W takes five times the steps, so it has its own number of photos.
    """
    p = chapter.parameters
    tables: dict[str, pd.DataFrame] = {}
    for attacks, n in ((["pgd", "mi_fgsm"], p.n_attacked), (["cw"], p.n_cw)):
        cases = [("none", False), *product(attacks, (False, True))]
        steps = {"steps": p.attack_steps or None}
        metrics = [
            ("under_attack", {"attack": attack, "read": read, "scrambled": scrambled} | steps)
            for (attack, scrambled), read in product(cases, _READS)
        ]
        audits = [(["bicam"], metrics)]
        study = chapter.study(HeldOutAudit, heads=heads, audits=audits, photos="correct", n=n, seed=p.seed)
        tables |= dict.fromkeys(attacks, study.tables["scores"])
    return tables
