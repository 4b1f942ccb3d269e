"""HTML pages that need nothing but themselves. Every value put into one is escaped."""

from collections.abc import Iterator

import jinja2


def render_page(package: str, template: str, **values: object) -> Iterator[bytes]:
    """`template` lies in `package`, and may extend page.html."""
    loaders = [jinja2.PackageLoader(name, ".") for name in (package, "oncofed_common")]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders), autoescape=True, undefined=jinja2.StrictUndefined
    )
    for part in templates.get_template(template).generate(**values):
        yield part.encode(errors="replace")
