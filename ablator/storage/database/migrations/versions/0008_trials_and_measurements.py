"""Add the keys of measurements, budgets and readers, and two metrics. Keep trials and evaluations out of two views."""

from alembic import op

from ablator.storage.database.migrations.views import append_view_column

revision = "0008"
down_revision = "0007"

COLUMNS = {
    "learn_matrix": "BOOLEAN DEFAULT 0", "noise": "TEXT DEFAULT 'gaussian'", "photons": "FLOAT", "init": "TEXT",
    "flop_budget": "FLOAT", "augment": "TEXT DEFAULT 'none'", "rate_mix": "TEXT", "axes": "TEXT", "fftshift": "TEXT",
    "views": "INTEGER", "protocol": "TEXT DEFAULT 'simulated'", "acceleration": "FLOAT", "center_fraction": "FLOAT",
    "psnr_y": "FLOAT", "nmse": "FLOAT",
}  # fmt: skip

SCHEMA = """
ALTER TABLE steps ADD COLUMN psnr_y FLOAT;
ALTER TABLE steps ADD COLUMN nmse FLOAT;
ALTER TABLE members ADD COLUMN is_trial BOOLEAN NOT NULL DEFAULT 0;
DROP VIEW curves;
CREATE VIEW curves AS SELECT run_id, step, psnr_db, mse, ssim FROM steps
WHERE run_id IN (SELECT run_id FROM runs WHERE kind = 'train');
DROP VIEW study_runs;
CREATE VIEW study_runs AS SELECT study, run_id FROM members JOIN runs USING (run_id)
WHERE kind = 'train' AND NOT is_trial
"""


def upgrade() -> None:
    for statement in SCHEMA.split(";"):
        op.execute(statement)
    for column, sql_type in COLUMNS.items():
        op.execute(f"ALTER TABLE runs ADD COLUMN {column} {sql_type}")
        append_view_column("results", column)
