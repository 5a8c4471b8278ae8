"""The result of `xaibook bench`, for the terminal and for the manual."""

from typing import Any

from xaibook.report.names import backbone_title
from xaibook.report.tables import Table, table

_HEADER = ["Work", "Model", "Photos", "Other side", "xaibook", "Faster", "Target", "In passes", "Largest gap"]
_PASS_HEADER = ["Model", "Pass", "Threads", "Precision", "As loaded", "xaibook", "Peak", "Share of peak"]


def speed_text(result: dict[str, Any]) -> str:
    """Lay out a benchmark's result, as `xaibook bench --json` prints it, as plain text."""
    return "\n\n".join([*map(str, _tables(result)), _scaling(result)])


def speed_html(result: dict[str, Any]) -> str:
    """Lay out a benchmark's result, as `xaibook bench --json` prints it, as HTML."""
    return "".join(shown._repr_html_() for shown in _tables(result)) + f"<p>{_scaling(result)}</p>"


def _tables(result: dict[str, Any]) -> list[Table]:
    shared = {"model": result["model"], "images": result["images"], "precision": "fp32"}
    works = [shared | work for work in [*result["workloads"], *result.get("more_workloads", [])]]
    tables = [table(map(_work_row, works), _HEADER, _setup(result))]
    if "passes" in result:
        caption = "Milliseconds an image. The peak is that of a large matrix product, in GFLOP/s."
        if not result["native_bf16"]:
            caption += " This device only emulates bf16, so only a forward pass was timed in it."
        tables.append(table(map(_pass_row, result["passes"]), _PASS_HEADER, caption))
    return tables


def _work_row(work: dict[str, Any]) -> list[str]:
    ratio = work["peer_seconds"] / work["our_seconds"]
    return [
        work["work"] + (", in bf16" if work["precision"] == "bf16" else ""),
        backbone_title(work["model"]),
        str(work["images"]),
        *(f"{work[side] / work['images']:.2f}\xa0s" for side in ("peer_seconds", "our_seconds")),
        f"{ratio:.2f}×",
        f"{work['target']:g}×, {'met' if ratio >= work['target'] else 'missed'}",
        f"{work['share_in_passes']:.0%}",
        f"{work['difference']:.4f}",
    ]


def _pass_row(timed: dict[str, Any]) -> list[str]:
    return [
        backbone_title(timed["model"]),
        *(str(timed[key]) for key in ("pass", "threads", "precision")),
        *("–" if timed[key] is None else f"{1000 * timed[key]:.1f}" for key in ("loaded_seconds", "seconds")),
        f"{timed['peak_flops_per_second'] / 1e9:.0f}",
        f"{timed['share_of_peak']:.0%}",
    ]


def _setup(result: dict[str, Any]) -> str:
    libraries = ", ".join(
        f"{name} {result['libraries'][name]}" for name in ("torch", "captum", "grad-cam", "quantus")
    )
    return (
        f"Seconds for each photo of {result['size']} px. The other side is Captum, grad-cam and Quantus in "
        f"fp32, unless the row names another. The targets are for an AMD processor with AVX-512. "
        f"Measured on: {result['hardware']}; {libraries}."
    )


def _scaling(result: dict[str, Any]) -> str:
    few, many = result["scaling"]
    time, memory = (many[key] / few[key] for key in ("seconds", "peak_megabytes"))
    return (
        f"An audit of {many['images']} photos takes {time:.1f} times as long as one "
        f"of {few['images']}, and {memory:.2f} times the memory "
        f"({many['peak_megabytes']:.0f} MB at its peak). The command line's help answers in "
        f"{result['help_seconds']:.2f} s."
    )
