"""What pages share: their titles, and the templates that extend render/layout.html.jinja."""

import base64

import jinja2

from histodg.dataset import DatasetInfo
from histodg.render.row_keys import RowKeys
from histodg.render.table import shade_colour


def dataset_title(info: DatasetInfo) -> str:
    return f"{info.name} (synthetic)" if info.synthetic else info.name


def page_template(name: str) -> jinja2.Template:
    """Load a template by its path within the package.

    Render it with your own `row_keys` to learn which samples the page's keys stand for.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("histodg", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["colour"] = shade_colour
    environment.globals["row_keys"] = RowKeys()
    return environment.get_template(name)
