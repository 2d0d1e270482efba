"""Apply a trained network to whole images and raw measurements, and export it."""
