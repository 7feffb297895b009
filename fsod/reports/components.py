"""Tables, figures and template rendering."""

import base64
import csv
import io
import re
import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from energy.emissions import escape_csv_formula

PAGE_FILE = "report.html"


class Table(NamedTuple):
    """A table. `name` is the stem of its CSV file."""

    name: str
    title: str
    header: list[str]
    rows: list[list[Any]]

    def to_markdown(self) -> str:
        """Return the table in GitHub's Markdown."""
        lines = [list(map(escape_markdown, row)) for row in (self.header, *self.rows)]
        lines.insert(1, ["---"] * len(self.header))
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def write_csv(self, path: Path, energy_label: str | None = None) -> None:
        """Write the table. `energy_label` is added to every row, as the column `energy`."""
        extra_header, extra_cells = (["energy"], [energy_label]) if energy_label else ([], [])
        with path.open("w", newline="", encoding="utf-8") as file:
            rows = [self.header + extra_header, *(row + extra_cells for row in self.rows)]
            csv.writer(file).writerows(map(escape_csv_formula, row) for row in rows)


class EmbeddedImage(NamedTuple):
    """An encoded plot (".png") or photo (".jpg"). If `content` is empty, only the title is shown."""

    title: str
    suffix: str
    content: bytes


class FigureGroup(NamedTuple):
    """Images with one caption. They are separate files, so that a narrow screen can stack them."""

    name: str
    caption: str
    images: list[EmbeddedImage]


def render_plot(title: str, draw: Callable[[Axes], None]) -> EmbeddedImage:
    """Return a PNG image of the axes that `draw` fills."""
    # A class name may contain dollar signs, or characters that the font lacks.
    with (
        matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}),
        warnings.catch_warnings(action="ignore"),
    ):
        figure = Figure((5, 3.7), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        figure.suptitle(textwrap.fill(title, 52, max_lines=2, placeholder="…"), size=11)
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return EmbeddedImage(title, ".png", buffer.getvalue())


def add_legend(axes: Axes, **options: Any) -> None:
    """Add a legend to the right of the axes."""
    axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), **options)


def encode_photo(title: str, image: Image.Image | None) -> EmbeddedImage:
    """Return a JPEG image, or only the title if `image` is None."""
    buffer = io.BytesIO()
    if image:
        image.save(buffer, "JPEG", quality=85)
    return EmbeddedImage(title, ".jpg", buffer.getvalue())


def write_page(directory: Path, template_name: str, **variables: Any) -> None:
    """Render a template to `PAGE_FILE`, with all variables HTML-escaped."""
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    (directory / PAGE_FILE).write_text(environment.get_template(template_name).render(**variables), "utf-8")


def escape_markdown(value: object) -> str:
    """Return `value` as one line of literal Markdown text."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(str(value).split()))
