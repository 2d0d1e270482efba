"""Move evaluations into the `runs` table, so that they are scheduled like runs. The views return the same rows."""

from alembic import op

revision = "0003"
down_revision = "0002"

SCHEMA = """
ALTER TABLE runs ADD COLUMN kind TEXT;
ALTER TABLE runs ADD COLUMN input_snr_db FLOAT;
UPDATE runs SET kind = 'train';

INSERT INTO runs (
    run_id, kind, state, matrix, rate, sigma, size, data, patches, split, crop, data_id, n_test, input_snr_db, spec
) SELECT
    measurement_id, 'evaluate', CASE WHEN done THEN 'done' ELSE 'planned' END,
    json_extract(spec, '$.settings.matrix'), json_extract(spec, '$.settings.rate'),
    json_extract(spec, '$.settings.sigma'), json_extract(spec, '$.settings.size'),
    json_extract(spec, '$.settings.data'), json_extract(spec, '$.settings.patches'),
    json_extract(spec, '$.settings.split'), json_extract(spec, '$.settings.crop'),
    json_extract(spec, '$.data_id'), json_extract(spec, '$.n_test'), value, spec
FROM measured;
INSERT OR IGNORE INTO members SELECT name, id.value
FROM studies, json_each(definition, '$.tables') AS layout, json_each(layout.value, '$.cells') AS cell,
    json_each(cell.value, '$.ids') AS id
WHERE json_extract(layout.value, '$.metric') = 'input_snr_db';

DROP VIEW measurements;
DROP TABLE measured;
CREATE VIEW measurements AS SELECT
    run_id AS measurement_id, matrix, rate, sigma, size, data, patches, split, crop, data_id, n_test,
    'input_snr_db' AS metric, input_snr_db AS value
FROM runs WHERE kind = 'evaluate' AND state = 'done';

DROP VIEW study_runs;
CREATE VIEW study_runs AS SELECT study, run_id FROM members JOIN runs USING (run_id) WHERE kind = 'train';

DROP VIEW results;
CREATE VIEW results AS SELECT
    run_id, state, algorithm, residual, steps, backprojection, start, projector, layers, channels, loss, omega, skip,
    matrix, rate, sigma, size, data, patches, split, crop, recipe, updates, epochs, batch_size, lr, precision, seed,
    data_id, recipe_version, n_test, psnr_db, mse, ssim, val_psnr_db, linear_psnr_db, linear_kind, best_epoch,
    train_seconds, device, note, trained_in
FROM runs WHERE kind = 'train'
"""


def upgrade() -> None:
    for statement in SCHEMA.split(";"):
        op.execute(statement)
