import click

from gpurun.cli import common
from gpurun.store.records import STATUSES
from gpurun.views import text


@common.command
@click.option("--name", metavar="PATTERN", help="Only runs with this name; * matches anything.")
@click.option("--status", type=click.Choice(STATUSES), help="Only runs in this state.")
@click.option("--where", multiple=True, metavar="KEY=VALUE", help="Only runs with this setting.")
@click.option("--sort", metavar="KEY", help="A metric (best first), a setting or `seconds`.")
@click.option("--reverse", is_flag=True, help="The other way round.")
@click.option("--limit", type=click.IntRange(1), help="Only the first so many.")
@click.option("--trials", is_flag=True, help="List a sweep's trials in its place.")
@common.csv_option
def command(
    call: common.Call,
    name: str | None,
    status: str | None,
    where: tuple[str, ...],
    sort: str | None,
    reverse: bool,
    limit: int | None,
    trials: bool,
    as_csv: bool,
) -> None:
    """List the runs, oldest first. A sweep is one line."""
    from gpurun.config.source import parse_settings
    from gpurun.views import listing, runs

    found = listing.records_in(call.runs_dir, trials)
    records = listing.select(found, name, status, parse_settings(where), sort, reverse, limit)
    if not records:
        common.say(f"No runs to list in {call.runs_dir}.")

    def as_text() -> str:
        if as_csv:
            return text.dicts_as_csv([listing.fields(record) for record in records])
        return runs.listing(records, sort)

    call.result([record.as_json() for record in records] if call.as_json else None, as_text)
