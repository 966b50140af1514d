"""A service whose training processes fail on request, as `faulty_command` defines."""

import json
import sqlite3
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.servers import Service


class FaultyService(Service):
    def build_command(self, *arguments):
        # As a script: importing the package `tests` would clear the PHISWEEP_* variables.
        script = Path(__file__).with_name("faulty_command.py")
        return [sys.executable, "-P", str(script), *map(str, arguments)]

    @contextmanager
    def inject_fault(self, fault):
        path = self.home / "faults" / fault
        path.parent.mkdir(exist_ok=True)
        path.touch()
        try:
            yield
        finally:
            path.unlink()

    def read_tasks(self, job):
        with closing(sqlite3.connect(self.home / "phisweep.sqlite", timeout=30)) as database:
            database.row_factory = sqlite3.Row
            query = "SELECT * FROM tasks WHERE job_id = ? ORDER BY id"
            return [dict(row) for row in database.execute(query, [job.id])]

    def read_ended_attempts(self, job):
        """Return the log's record of each ended attempt at a task of `job`."""
        lines = self.log_path.read_text().splitlines()
        records = [json.loads(line) for line in lines if line.startswith("{")]
        return [record for record in records if record.get("job") == job.id and "outcome" in record]
