"""Sweep a real model through the service, then score a few texts with the best layer."""

import os
import random
import shlex
import sys

import typer

from phi_common.owner_token import read_owner_token
from phi_common.settings import Settings
from phisweep import Client, display
from phisweep.address import format_sign_in_url
from phisweep.follow import follow_job

MODEL = "EleutherAI/pythia-70m"
PROSE = (
    "A cache pays off only when the same value is asked for again before it is evicted. If the "
    "working set is a little larger than the cache, a least-recently-used policy throws away each "
    "entry just before it is needed, and the program runs slower than it would with no cache."
)
CODE = """def merge(left, right):
    merged = []
    while left and right:
        smaller = left if left[0].weight <= right[0].weight else right
        merged.append(smaller.pop(0))
    return merged + left + right
"""
SHUFFLED = " ".join(random.Random(0).sample(PROSE.split(), len(PROSE.split())))
REPEATED = "A cache pays off. " * 12


def run_demo(client: Client) -> None:
    """Sweep and score. Raises `typer.Exit`, after printing the cause, if the sweep fails."""
    # The quick budget has few fine-tuning steps, so a lower KL weight keeps the loss delta small.
    queued_sweep = client.submit(MODEL, layers=[2, 4], budget="quick", kl_weight=0.6, name="Demo")
    follow_job(client, queued_sweep, as_json=False)
    sweep = client.get(queued_sweep.id)
    if sweep.recommended_layer is not None:
        print("\nScoring prose, code, the prose shuffled, and one sentence repeated:")
        scoring = client.submit_scoring(sweep.id, [PROSE, CODE, SHUFFLED, REPEATED])
        display.print_job(client.wait(scoring), as_json=False)


def print_dashboard_url(client: Client) -> None:
    """Print how to open the dashboard, with the owner's token for the home directory's service."""
    if os.environ.get("PHISWEEP_URL"):
        print(f"The dashboard is at {client.url}")
        return
    home = Settings().home
    token = read_owner_token(home)
    if client.temporary:
        executable = shlex.quote(f"{os.path.relpath(sys.prefix)}/bin/phisweep")
        print("To see the dashboard, start the service:")
        print(f"  PHISWEEP_HOME={shlex.quote(str(home))} {executable} serve")
        print(f"Once it listens, open {format_sign_in_url('http://127.0.0.1:8000', token)}")
    else:
        print(f"The dashboard is at {format_sign_in_url(client.url, token)}")


def main() -> int:
    """Return the exit status."""
    with Client() as client:
        try:
            run_demo(client)
        except typer.Exit as exit_request:
            return exit_request.exit_code
        print_dashboard_url(client)
    return 0


if __name__ == "__main__":
    sys.exit(main())
