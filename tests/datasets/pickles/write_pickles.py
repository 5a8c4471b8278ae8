"""Writes a made-up table in the form of an official WM-811K file, with whichever pandas runs it.

python2.7 write_pickles.py kaggle python2-pandas0.19.pkl
python3.11 write_pickles.py mirlab python3-pandas1.5.pkl
"""

import sys

import numpy as np
import pandas as pd

LABELS = ["none", None, "Near-full", "Edge-Loc", None, "none"]


def frame(form):
    def label(text):
        if form == "kaggle":
            return np.array([[text]]) if text else np.zeros((0, 0))
        return text or np.array([0, 0])

    rows = []
    for row, text in enumerate(LABELS):
        dies = (np.arange(15 * (3 + row % 5)) % 3).astype(np.uint8).reshape(15, -1)  # the last is a twin
        part = label(text and "Training")
        rows.append([dies, 1683.0, np.str_("lot" + str(row // 2 + 1)), row + 1.0, part, label(text)])
    flag = "trianTestLabel" if form == "kaggle" else "trainTestLabel"
    table = pd.DataFrame(rows, columns=["waferMap", "dieSize", "lotName", "waferIndex", flag, "failureType"])
    return table if form == "kaggle" else table[sorted(table.columns)]


if __name__ == "__main__":
    frame(sys.argv[1]).to_pickle(sys.argv[2])
