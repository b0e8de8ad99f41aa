"""Learning, with no I/O and no clock: generators, classifiers, privacy and the strategies."""
