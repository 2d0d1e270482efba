"""Add `[[test]]` results, cost metrics, component arguments, and keys for network options and image shapes."""

from alembic import op

from ablator.storage.database.migrations.views import append_view_column

revision = "0006"
down_revision = "0005"

COLUMNS = {
    "shared": "BOOLEAN DEFAULT 0", "pass_features": "BOOLEAN DEFAULT 0", "normalise": "BOOLEAN DEFAULT 0",
    "blocks": "INTEGER DEFAULT 1", "distance": "TEXT DEFAULT 'mse'", "coils": "INTEGER", "width": "INTEGER",
    "colour": "BOOLEAN DEFAULT 0", "phase": "TEXT DEFAULT 'none'", "denoising": "INTEGER", "arguments": "TEXT",
    "parameters": "FLOAT", "flop": "FLOAT", "inference_ms": "FLOAT",
}  # fmt: skip

# If two studies use one test name for a run, the later plan wins: SQLite takes bare columns from the max() row.
SCHEMA = """
ALTER TABLE runs ADD COLUMN weight FLOAT;
UPDATE runs SET coils = 1 WHERE matrix = 'fourier';
CREATE TABLE image_scores (run_id TEXT NOT NULL PRIMARY KEY, content TEXT);
CREATE TABLE tested (
    study TEXT NOT NULL, test TEXT NOT NULL, run_id TEXT NOT NULL, evaluation_id TEXT, PRIMARY KEY (study, test, run_id)
) WITHOUT ROWID;
CREATE VIEW evaluations AS SELECT
    latest.run_id, test, json_extract(value, '$[0]') AS image, json_extract(value, '$[1]') AS psnr_db,
    json_extract(value, '$[3]') AS ssim, json_extract(value, '$[2]') AS mse
FROM (
    SELECT run_id, test, evaluation_id, max(planned_at) FROM tested JOIN studies ON name = study GROUP BY run_id, test
) AS latest JOIN image_scores ON image_scores.run_id = evaluation_id, json_each(content);
DROP VIEW measurements;
CREATE VIEW measurements AS SELECT
    run_id AS measurement_id, matrix, rate, sigma, size, data, patches, split, crop, data_id, n_test,
    'input_snr_db' AS metric, input_snr_db AS value
FROM runs WHERE kind = 'evaluate' AND state = 'done' AND json_extract(spec, '$.method') IS NULL
"""


def upgrade() -> None:
    for column, sql_type in COLUMNS.items():
        op.execute(f"ALTER TABLE runs ADD COLUMN {column} {sql_type}")
        append_view_column("results", column)
    for statement in SCHEMA.split(";"):
        op.execute(statement)
