"""`oncofed report`."""

from pathlib import Path

from oncofed_common.errors import InputError


def rebuild_report(folder: Path) -> Path:
    """From the folder's records or, where only the report's numbers are kept, from those."""
    from oncofed_common.evidence.report import Report
    from oncofed_common.evidence.report_files import NUMBERS, write_report
    from oncofed_server.folder import ServerFolder

    if (folder / "summary.json").exists():
        from oncofed.simulation.report import run_report

        return write_report(run_report(folder), folder)
    if ServerFolder.at(folder).checkpoint.exists():
        from oncofed_server.report import study_report

        return write_report(study_report(folder), folder)
    from oncofed_client.site.folder import SiteFolder  # slow to import, and no server needs it

    if (site := SiteFolder.at(folder)).site_file.exists() and site.signing_key.exists():
        from oncofed_client.site.report import write_own_report

        return write_own_report(folder)
    if (folder / NUMBERS).exists():
        return write_report(Report.load(folder / NUMBERS), folder)
    raise InputError(
        f"{folder} holds nothing to report on. Give the folder of a finished simulation, study, "
        "site, evaluation or comparison."
    )
