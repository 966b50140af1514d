"""Commands that run and administer the service. They use its database directly, not the API."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from phisweep.commands.options import Device

if TYPE_CHECKING:
    from phi_store.db.engine import Database

app = Typer()
token_app = Typer(help="Create, list and revoke access tokens.", no_args_is_help=True)
app.add_typer(token_app, name="token")


@app.command("serve")
def start_service(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    workers: Annotated[int, Option(min=0, max=64, help="Number of workers to start.")] = 1,
    device: Device = None,
    root_path: Annotated[
        str, Option(help="The path prefix that a reverse proxy strips, such as /phisweep.")
    ] = "",
    print_token: Annotated[
        bool | None,
        Option(
            "--print-token/--no-print-token",
            help="Print the owner's sign-in URL. Default: only if standard output is a terminal.",
        ),
    ] = None,
    on_demand: Annotated[bool, Option("--on-demand", hidden=True)] = False,
) -> None:
    """Run the API, the dashboard and workers."""
    from phi_common.logs import configure_logging
    from phi_common.settings import Settings
    from phisweep.serve import run_service

    configure_logging()
    run_service(
        Settings(),
        host,
        port,
        workers,
        device,
        on_demand=on_demand,
        root_path=root_path,
        # A pipe or a file is usually a log.
        print_token=sys.stdout.isatty() if print_token is None else print_token,
    )


@app.command("worker")
def start_worker(
    device: Device = None,
    name: Annotated[
        str | None,
        Option(help="Unique among workers. A restart with the same name resumes at once."),
    ] = None,
) -> None:
    """Run one worker."""
    from phi_common.settings import Settings
    from phi_worker.main import run_worker

    run_worker(Settings(), device, name)


def _open_database() -> "Database":
    from phi_common.settings import Settings
    from phi_store.db.engine import Database

    return Database(Settings())


@app.command("migrate")
def migrate_database() -> None:
    """Create the database's tables, or bring them up to date."""
    from phi_store.db import migration

    migration.upgrade_schema(_open_database())
    print("The database is up to date.")


@token_app.command("create")
def create_token(
    name: Annotated[str, Argument(help="The user's name, recorded as the owner of their jobs.")],
    admin: Annotated[bool, Option("--admin", help="May cancel and delete any job.")] = False,
) -> None:
    """Print a new token. It cannot be shown again."""
    from phi_store.db import migration
    from phi_store.repositories import tokens

    database = _open_database()
    migration.create_if_empty(database)
    with database.write() as session:
        secret = tokens.create_token(session, name, admin=admin)
    print(secret)


@token_app.command("list")
def list_tokens() -> None:
    """List each token's name and role."""
    from phi_store.db import migration
    from phi_store.repositories import tokens

    database = _open_database()
    if migration.is_empty(database):
        return
    migration.require_current_schema(database)
    with database.read() as session:
        for token in tokens.list_tokens(session):
            role = "admin" if token.admin else "member"
            print(token.name, f"{role} revoked" if token.revoked else role)


@token_app.command("revoke")
def revoke_token(name: str) -> None:
    """Revoke a token, with immediate effect."""
    from phi_store.db import migration
    from phi_store.repositories import tokens

    database = _open_database()
    migration.create_if_empty(database)
    with database.write() as session:
        tokens.revoke_token(session, name)
    print(f"Revoked {name}.")
