"""Update or rebuild the database from jobs/.

Example: ablator sync"""

import logging

import ablator
from ablator.cli.options import DatabasePath
from ablator.schema.records import FINISHED


def run_command(db: DatabasePath = None) -> None:
    states = ablator.sync(db=db).values()
    finished_count = sum(state in FINISHED for state in states)
    logging.getLogger("ablator").info("Up to date: %d of %d runs have a result", finished_count, len(states))
