"""From images to measurements: operators, noise and the inverse problem to train on."""
