"""Read images and matrices, then extract and split patches. This package does not import torch."""

TEST_GROUP_COUNT = 64  # groups of test subjects: enough to estimate their variance, few enough to store for every run
