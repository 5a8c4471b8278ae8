"""The result of `xaibook bench`, for the terminal and for the manual."""

from typing import Any

import pandas as pd

from xaibook.report.tables import table

_HEADER = ["Work", "Peers", "xaibook", "Faster", "Target", "In passes", "Largest gap"]


def speed_text(found: dict[str, Any]) -> str:
    rows = pd.DataFrame(_rows(found), columns=_HEADER).to_string(index=False)
    return "\n".join([rows, _method(found), _scaling(found)])


def speed_html(found: dict[str, Any]) -> str:
    return table(_rows(found), _HEADER, _method(found))._repr_html_() + f"<p>{_scaling(found)}</p>"


def _rows(found: dict[str, Any]) -> list[list[str]]:
    rows = []
    for work in found["workloads"]:
        ratio = work["peer_seconds"] / work["our_seconds"]
        rows.append(
            [
                work["work"],
                *(f"{work[side] / found['images']:.2f}\xa0s" for side in ("peer_seconds", "our_seconds")),
                f"{ratio:.2f}×",
                f"{work['target']:g}×, {'met' if ratio >= work['target'] else 'missed'}",
                f"{work['share_in_passes']:.0%}",
                f"{work['difference']:.4f}",
            ]
        )
    return rows


def _method(found: dict[str, Any]) -> str:
    libraries = ", ".join(
        f"{name} {found['libraries'][name]}" for name in ("torch", "captum", "grad-cam", "quantus")
    )
    return (
        f"Seconds for each of {found['images']} photos: {found['model']}, {found['size']} px, fp32. "
        f"{found['hardware']}; {libraries}."
    )


def _scaling(found: dict[str, Any]) -> str:
    few, many = found["scaling"]
    time, memory = (many[each] / few[each] for each in ("seconds", "peak_megabytes"))
    return (
        f"An audit of {many['images']} photos takes {time:.1f} times as long as one "
        f"of {few['images']}, and {memory:.2f} times the memory "
        f"({many['peak_megabytes']:.0f} MB at its peak). The command line's help answers in "
        f"{found['help_seconds']:.2f} s."
    )
