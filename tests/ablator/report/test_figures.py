"""Training history figures beside the authors' training logs."""

import pytest

import ablator

FIGURES = "".join(
    f'[[figure]]\nnumber = {number}\nkind = "history"\nset = {{ {override} }}\n'
    for number, override in enumerate(["omega = 1", "omega = 0.5", "sigma = 0.1"], start=1)
)


@pytest.mark.slow
def test_history_figure_shows_published_losses_only_for_the_same_settings(study):
    study("run", study.write_grid(FIGURES, steps=5, rate=0.1, updates=40))
    history = study.query_rows(
        "select history.* from history join results using (run_id) where omega = 1 and sigma = 0 order by epoch"
    )
    figure = ablator.Study().figure(1, compare=True)
    for axes, field, first_value in zip(figure.axes, ("train_loss", "val_mse"), (0.15741, 0.010968), strict=True):
        measured, published = (line.get_xydata().tolist() for line in axes.lines)
        assert measured == [[epoch["updates"], epoch[field]] for epoch in history]
        assert (published[0], published[-1][0]) == ([563, first_value], 168_900)
        assert not any("$" in label.get_text() for label in axes.get_xticklabels() + axes.get_yticklabels(which="both"))
    for number in (2, 3):
        figure = ablator.Study().figure(number, compare=True)
        assert [line.get_linestyle() for axes in figure.axes for line in axes.lines] == ["-"]
