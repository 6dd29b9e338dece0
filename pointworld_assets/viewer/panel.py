"""What stands beside the scene, as HTML. Text from the data is escaped."""

import html
from collections.abc import Mapping

import numpy as np

from pointworld_assets.droid.gate import TOLERANCE
from pointworld_assets.viewer.gallery import ClipView, Fit
from pointworld_assets.workspace.text import for_terminal

_RED, _GREEN, _GREY = "#e5534b", "#3fb984", "#8a8f9c"
_WIDTH, _LANE, _MARGIN = 340, 30, 16
_ROWS_AROUND = 4
_MOST_TEXT = 2000


def banners(view: ClipView) -> str:
    blocked = view.blocked and _banner(
        "BLOCKED", f"{view.blocked.rstrip('.')}. Keeping a clip does not let it past the gate."
    )
    return f"{blocked or ''}{_banner('Nothing to draw', view.lack) if view.lack else ''}"


def facts(view: ClipView) -> str:
    row, verdict = view.row, view.row.get("verdict") or "not judged"
    instructions = "not fetched" if view.instructions is None else "; ".join(view.instructions) or "none"
    said = {"task": row.get("task"), "instructions": instructions, "verdict": verdict, "reason": row.get("reason")}
    plot = _plot(view.fit) if view.fit else "<p>The recording is not at hand, so there is no plot.</p>"
    return _table(said) + plot + _table(view.measures)


def _plot(fit: Fit) -> str:
    """A lane for each joint, at its own scale."""
    first, last = max(0, min(fit.rows) - _ROWS_AROUND), max(fit.rows) + _ROWS_AROUND
    recorded, inside = fit.recorded[first : last + 1], np.array(fit.rows) < len(fit.recorded)
    gaps = np.abs(fit.joints - fit.recorded[np.where(inside, fit.rows, 0)])
    fits = inside[:, None] & (gaps <= TOLERANCE)

    def x(row: int) -> float:
        return _MARGIN + (row - first) / (last - first) * (_WIDTH - 2 * _MARGIN)

    shapes = []
    for joint in range(fit.joints.shape[1]):
        values = np.nan_to_num(np.concatenate([recorded[:, joint], fit.joints[:, joint]]).astype(np.float64))
        heights = _LANE * (joint + 0.88 - 0.76 * (values - values.min()) / max(np.ptp(values), 1e-5))
        line = " ".join(f"{x(first + n):.1f},{y:.1f}" for n, y in enumerate(heights[: len(recorded)]))
        shapes.append(f'<text x="0" y="{_LANE * (joint + 0.6)}" font-size="10" fill="{_GREY}">{joint + 1}</text>')
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{_GREY}"/>')
        shapes += (
            f'<circle cx="{x(row):.1f}" cy="{y:.1f}" r="2.3" fill="{_GREEN if on_line else _RED}"/>'
            for row, y, on_line in zip(fit.rows, heights[len(recorded) :], fits[:, joint], strict=True)
        )
    caption = f"The 7 joints over rows {first} to {last}. The line is the recording; a frame that is off it is red."
    drawing = f'<svg viewBox="0 0 {_WIDTH} {_LANE * 7}" role="img">{"".join(shapes)}</svg>'
    return f'{drawing}<div style="color:{_GREY}">{caption}</div>'


def _table(values: Mapping[str, object]) -> str:
    label = f'<td style="color:{_GREY};white-space:nowrap;vertical-align:top">'
    rows = (
        f"<tr>{label}{_text(name)}</td><td>{_text(value)}</td></tr>"
        for name, value in values.items()
        if value is not None
    )
    return f'<table style="margin:6px 0;border-spacing:4px 1px">{"".join(rows)}</table>'


def _banner(title: str, message: str) -> str:
    return f'<div class="banner"><b>{title}</b>: {_text(message)}</div>'


def _text(value: object) -> str:
    return html.escape(for_terminal(f"{value:.4g}" if isinstance(value, float) else value)[:_MOST_TEXT])
