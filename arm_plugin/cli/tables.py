"""The tables that commands print."""

from collections.abc import Mapping, Sequence

from arm_plugin.metrics.corruption import ALEXNET

# The ARM paper's headings, in the order of ALEXNET.
_HEADINGS = (
    "Gauss Shot Impulse Defocus Glass Motion Zoom Snow Frost Fog Bright Contrast Elastic Pixel Jpeg"
)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def results(figures: Mapping[str, float]) -> str:
    """Scripts read this."""
    lines = []
    for name, value in figures.items():
        if not name.endswith("time"):
            digits = 0 if isinstance(value, int) else 3 if "mAP" in name else 2
            lines.append(f"{name:<24}{value:>10.{digits}f}")
    return "\n".join(lines)


def corruptions(figures: Mapping[str, float]) -> str:
    def cell(key: str) -> str:
        return f"{figures[key]:.2f}" if key in figures else "-"

    return aligned(
        [
            ["", *_HEADINGS.split(), "mCE"],
            ["Error", *(cell(f"error/{name}") for name in ALEXNET), ""],
            ["CE", *(cell(f"CE/{name}") for name in ALEXNET), cell("mCE")],
        ]
    )
