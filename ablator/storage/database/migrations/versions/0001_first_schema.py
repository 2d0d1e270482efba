"""Create the initial tables and views."""

from alembic import op

revision = "0001"
down_revision = None

SCHEMA = """
CREATE TABLE runs (
    run_id TEXT NOT NULL PRIMARY KEY, state TEXT,
    algorithm TEXT, residual BOOLEAN, steps INTEGER, backprojection TEXT, start TEXT,
    projector TEXT, layers INTEGER, channels INTEGER, loss TEXT, omega FLOAT, skip INTEGER,
    matrix TEXT, rate FLOAT, sigma FLOAT, size INTEGER, data TEXT, patches INTEGER, split TEXT, crop TEXT,
    recipe TEXT, updates INTEGER, epochs INTEGER, batch_size INTEGER, lr FLOAT, precision TEXT, seed INTEGER,
    data_id TEXT, recipe_version INTEGER, n_test INTEGER,
    psnr_db FLOAT, mse FLOAT, ssim FLOAT, val_psnr_db FLOAT, linear_psnr_db FLOAT, linear_kind TEXT,
    best_epoch INTEGER, train_seconds FLOAT, device TEXT, note TEXT, job_id TEXT, spec JSON
);
CREATE TABLE steps (
    run_id TEXT NOT NULL, step INTEGER NOT NULL, psnr_db FLOAT, mse FLOAT, ssim FLOAT, PRIMARY KEY (run_id, step)
) WITHOUT ROWID;
CREATE TABLE history (
    run_id TEXT NOT NULL, epoch INTEGER NOT NULL, updates INTEGER, train_loss FLOAT, val_mse FLOAT, val_psnr_db FLOAT,
    seconds FLOAT, PRIMARY KEY (run_id, epoch)
) WITHOUT ROWID;
CREATE TABLE attempts (
    run_id TEXT NOT NULL, started_at TEXT NOT NULL, ended_at TEXT, batch TEXT, host TEXT, device TEXT, job_id TEXT,
    versions JSON, revision TEXT, from_update INTEGER, error TEXT, PRIMARY KEY (run_id, started_at)
);
CREATE TABLE studies (name TEXT NOT NULL PRIMARY KEY, planned_at TEXT, definition JSON);
CREATE TABLE members (study TEXT NOT NULL, run_id TEXT NOT NULL, PRIMARY KEY (study, run_id)) WITHOUT ROWID;
CREATE TABLE measured (measurement_id TEXT NOT NULL PRIMARY KEY, spec JSON, metric TEXT, done BOOLEAN, value FLOAT);
CREATE TABLE study_files (name TEXT NOT NULL PRIMARY KEY, stamp TEXT);

CREATE VIEW results AS SELECT
    run_id, state, algorithm, residual, steps, backprojection, start, projector, layers, channels, loss, omega, skip,
    matrix, rate, sigma, size, data, patches, split, crop, recipe, updates, epochs, batch_size, lr, precision, seed,
    data_id, recipe_version, n_test, psnr_db, mse, ssim, val_psnr_db, linear_psnr_db, linear_kind, best_epoch,
    train_seconds, device, note
FROM runs;
CREATE VIEW curves AS SELECT run_id, step, psnr_db, mse, ssim FROM steps;
CREATE VIEW study_runs AS SELECT study, run_id FROM members;
CREATE VIEW measurements AS SELECT
    measurement_id,
    json_extract(spec, '$.settings.matrix') AS matrix, json_extract(spec, '$.settings.rate') AS rate,
    json_extract(spec, '$.settings.sigma') AS sigma, json_extract(spec, '$.settings.size') AS size,
    json_extract(spec, '$.settings.data') AS data, json_extract(spec, '$.settings.patches') AS patches,
    json_extract(spec, '$.settings.split') AS split, json_extract(spec, '$.settings.crop') AS crop,
    json_extract(spec, '$.data_id') AS data_id, json_extract(spec, '$.n_test') AS n_test, metric, value
FROM measured WHERE done
"""


def upgrade() -> None:
    for statement in SCHEMA.split(";"):
        op.execute(statement)
