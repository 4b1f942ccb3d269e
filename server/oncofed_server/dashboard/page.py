"""A study's status as a page."""

from oncofed_common.evidence.course_charts import course_charts
from oncofed_common.pages import render_page
from oncofed_server.status import Status


def status_page(status: Status) -> bytes:
    charts = course_charts(status.course)
    return b"".join(render_page(__package__, "status.html", status=status, charts=charts))
