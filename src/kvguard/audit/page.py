"""A report as one HTML page that loads nothing and runs nothing."""

import base64
import io

import jinja2
import numpy as np
from matplotlib.figure import Figure

from kvguard.audit.findings import Report, Samples
from kvguard.audit.routing import CHECK as ROUTING
from kvguard.audit.statistics import CONFIDENCE

_A, _B = "#0072b2", "#d55e00"


def render_page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kvguard.audit", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    charts = [
        (finding, _chart(finding.measurement.seconds))
        for finding in report.findings
        if finding.measurement and finding.measurement.seconds
    ]
    page = environment.get_template("page.html")
    return page.render(report=report, charts=charts, confidence=CONFIDENCE, routing=ROUTING)


def _chart(seconds: Samples) -> str:
    """Draw the four cumulative distributions, which are what the test compares, as a data URL."""
    figure = Figure(figsize=(4.6, 3.2))
    figure.subplots_adjust(left=0.13, right=0.97, bottom=0.15, top=0.85)
    axes = figure.subplots()
    curves = (
        (seconds.a_repeat, "A, own repeat", _A, "-"),
        (seconds.a_first, "A, miss", _A, ":"),
        (seconds.b_same, "B, A's prompt", _B, "-"),
        (seconds.b_fresh, "B, miss", _B, ":"),
    )
    for values, label, colour, style in curves:
        axes.ecdf(np.multiply(values, 1000), label=label, color=colour, linestyle=style)
    # A few stalls would squeeze everything else against the axis.
    low, high = np.quantile([values for values, *_ in curves], [0, 0.97]) * 1000
    margin = (high - low) / 20 + 0.01
    axes.set(xlim=(low - margin, high + margin), xlabel="time to reply (ms)", ylabel="share of trials")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize="small")
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
